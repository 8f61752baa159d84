// The backend that runs on Gloo's TCP transport. The CMake target hvcore::gloo provides Gloo.
#pragma once

#include <span>
#include <utility>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/backends/network/network_backend.hpp>
#include <hvcore/detail/transport/transport.hpp>

namespace hvcore {

/// Connects ranks on any number of hosts through Gloo's TCP transport, and needs no MPI. After the
/// loss of a rank, the others can shrink their communicator and go on. The traffic is not
/// encrypted, and docs/hosts.md says what HVCORE_SECRET protects against.
///
/// An application only constructs this class and passes it to a communicator, which calls the other
/// member functions. <hvcore/backend.hpp> has their contracts.
class gloo_backend : public detail::network_backend {
 public:
  /// Uses the group that the launcher's environment variables describe. The rendezvous takes place
  /// at HVCORE_ADDRESS, in HVCORE_RENDEZVOUS_DIR, or on the host where torchrun or srun has put
  /// rank 0. Throws usage_error if the variables are incomplete or invalid.
  gloo_backend();

  /// Uses `group`, and throws usage_error if it is invalid. The ranks connect later, in the
  /// communicator's constructor.
  explicit gloo_backend(network_group group);

  gloo_backend split(std::span<const int> members) {
    return gloo_backend(network_backend::split(members));
  }

  using network_backend::agree;

  gloo_backend regroup(const watchdog& watch) {
    return gloo_backend(network_backend::regroup(watch));
  }

 private:
  explicit gloo_backend(network_backend&& formed) : network_backend(std::move(formed)) {}
};

}  // namespace hvcore

#if defined(HVCORE_SEPARATE_COMPILATION)
extern template class hvcore::detail::transport_for<hvcore::gloo_backend>;
#else
#include <hvcore/detail/impl/gloo_backend.hpp>
#include <hvcore/detail/impl/network_backend.hpp>
#endif
