// The backend that runs on UCX. The CMake target hvcore::ucx provides UCX.
#pragma once

#include <span>
#include <utility>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/backends/network/network_backend.hpp>
#include <hvcore/detail/transport/transport.hpp>

namespace hvcore {

/// Connects ranks on any number of hosts through UCX, and needs no MPI. It starts, fails and
/// shrinks as gloo_backend does, but the waiting thread moves the data itself, which is faster. UCX
/// uses RDMA where the hosts have it; hvcore has only been run on UCX's TCP transport.
///
/// An application only constructs this class and passes it to a communicator, which calls the other
/// member functions. <hvcore/backend.hpp> has their contracts.
class ucx_backend : public detail::network_backend {
 public:
  /// Uses the group that the launcher's environment variables describe. The rendezvous takes place
  /// at HVCORE_ADDRESS, in HVCORE_RENDEZVOUS_DIR, or on the host where torchrun or srun has put
  /// rank 0. Throws usage_error if the variables are incomplete or invalid.
  ucx_backend();

  /// Uses `group`, and throws usage_error if it is invalid. The ranks connect later, in the
  /// communicator's constructor.
  explicit ucx_backend(network_group group);

  ucx_backend split(std::span<const int> members) {
    return ucx_backend(network_backend::split(members));
  }

  using network_backend::agree;

  ucx_backend regroup(const watchdog& watch) {
    return ucx_backend(network_backend::regroup(watch));
  }

 private:
  explicit ucx_backend(network_backend&& formed) : network_backend(std::move(formed)) {}
};

}  // namespace hvcore

#if defined(HVCORE_SEPARATE_COMPILATION)
extern template class hvcore::detail::transport_for<hvcore::ucx_backend>;
#else
#include <hvcore/detail/impl/network_backend.hpp>
#include <hvcore/detail/impl/ucx_backend.hpp>
#endif
