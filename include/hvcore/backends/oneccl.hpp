// The backend that runs on Intel's oneCCL. The CMake target hvcore::oneccl provides oneCCL.
#pragma once

#include <span>
#include <utility>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/backends/network/network_backend.hpp>
#include <hvcore/detail/transport/transport.hpp>

namespace hvcore {

/// Connects ranks on any number of hosts through oneCCL, for sites that run Intel's stack. It
/// starts as gloo_backend does. It cannot shrink, because oneCCL cannot cancel a transfer, so a
/// lost rank ends the job. oneCCL only moves the data, and hvcore does the arithmetic.
///
/// An application only constructs this class and passes it to a communicator, which calls the other
/// member functions. <hvcore/backend.hpp> has their contracts.
class oneccl_backend : public detail::network_backend {
 public:
  /// Uses the group that the launcher's environment variables describe. The rendezvous takes place
  /// at HVCORE_ADDRESS, in HVCORE_RENDEZVOUS_DIR, or on the host where torchrun or srun has put
  /// rank 0. Throws usage_error if the variables are incomplete or invalid.
  oneccl_backend();

  /// Uses `group`, and throws usage_error if it is invalid. The ranks connect later, in the
  /// communicator's constructor.
  explicit oneccl_backend(network_group group);

  oneccl_backend split(std::span<const int> members) {
    return oneccl_backend(network_backend::split(members));
  }

 private:
  explicit oneccl_backend(network_backend&& formed) : network_backend(std::move(formed)) {}
};

}  // namespace hvcore

#if defined(HVCORE_SEPARATE_COMPILATION)
extern template class hvcore::detail::transport_for<hvcore::oneccl_backend>;
#else
#include <hvcore/detail/impl/network_backend.hpp>
#include <hvcore/detail/impl/oneccl_backend.hpp>
#endif
