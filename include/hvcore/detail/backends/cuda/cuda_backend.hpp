// The class template behind nccl_backend, cuda_ipc_backend and cuda_staged_backend.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <hvcore/detail/backends/cuda/cuda_device.hpp>
#include <hvcore/detail/backends/cuda/hierarchical_ops.hpp>
#include <hvcore/detail/transport/transport.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// A policy that makes the device_ops of a GPU backend over a connected `Host` backend. All ranks
/// call its connect() together.
template <class Ops, class Host>
concept device_ops_over = requires(Host& host, const ops_context& context) {
  { Ops::connect(host, context) } -> std::convertible_to<std::unique_ptr<device_ops>>;
};

struct attach_later {};

/// Extends a host backend to tensors in GPU memory. `Host` negotiates and carries the tensors in
/// host memory, and `Ops` carries those on the GPU. No constructor touches the GPU. If a rank's GPU
/// cannot be used, the communicator's constructor throws backend_error on all ranks.
template <backend Host, device_ops_over<Host> Ops>
class cuda_backend : public Host {
 public:
  /// Uses a default-constructed `Host`. Local rank r takes the visible GPU `r % count`.
  cuda_backend() = default;

  /// Uses a default-constructed `Host`, and the GPU that has this CUDA device number.
  explicit cuda_backend(int device) : device_(device) {}

  /// Takes over `host`, which must not be connected yet.
  explicit cuda_backend(Host host, std::optional<int> device = {})
      : Host(std::move(host)), device_(device) {}

  /// Takes over `host`, and leaves the GPU alone until attach_gpu() is called. The ranks connect
  /// their GPUs in their first collective on them. The tests use this to imitate the Python
  /// package.
  cuda_backend(Host host, attach_later /*tag*/) : Host(std::move(host)), attaches_later_(true) {}

  /// The communicator calls this on all ranks, after it has connected `Host`.
  std::unique_ptr<device> connect_device(const device_context& context) {
    const auto check_peers = [&host = as_host()] {
      if constexpr (watchful_backend<Host>) {
        host.check_peers();
      }
    };
    return make_device(context, check_peers, host_ops());
  }

  /// A hierarchical_backend calls this if it spans several hosts and this backend is its `Local`.
  std::unique_ptr<device> connect_device(const hierarchical::device_levels& levels) {
    // The device connects before this function returns, so `levels` lasts long enough.
    const auto make_ops = [&](const ops_context& on) -> std::unique_ptr<device_ops> {
      return std::make_unique<hierarchical_ops>(on, levels, host_ops());
    };
    return make_device(levels.world, levels.check_peers, make_ops);
  }

  /// Splits `Host`. Each rank keeps its GPU.
  cuda_backend split(std::span<const int> members)
    requires splitting_backend<Host>
  {
    return successor(Host::split(members));
  }

  /// Regroups `Host` after the loss of a rank. Each rank keeps its GPU.
  cuda_backend regroup(const watchdog& watch)
    requires shrinking_backend<Host>
  {
    return successor(Host::regroup(watch));
  }

  /// Chooses the GPU of a connected backend, unless that has been done.
  friend void attach_gpu(const cuda_backend& backend, int ordinal) {
    backend.connected_->attach(ordinal);
  }

  /// Whether the ranks of a connected backend have connected their GPUs too.
  friend bool uses_gpu(const cuda_backend& backend) { return backend.connected_->is_connected(); }

 private:
  Host& as_host() { return *this; }

  ops_factory host_ops() {
    return [&host = as_host()](const ops_context& on) -> std::unique_ptr<device_ops> {
      return Ops::connect(host, on);
    };
  }

  std::unique_ptr<device> make_device(const device_context& context,
                                      std::function<void()> check_peers, ops_factory make_ops) {
    connected_ = new cuda_device(context, std::move(check_peers), device_, std::move(make_ops));
    std::unique_ptr<device> made(connected_);
    if (!attaches_later_) {
      made->connect();
    }
    return made;
  }

  [[nodiscard]] cuda_backend successor(Host host) const {
    cuda_backend next(std::move(host), connected_ != nullptr ? connected_->choice() : device_);
    next.attaches_later_ = attaches_later_;
    return next;
  }

  std::optional<int> device_;
  bool attaches_later_ = false;
  cuda_device* connected_ = nullptr;  // The communicator owns it, and this backend too.
};

}  // namespace HVCORE_CUDA_NAMESPACE

namespace hvcore::detail {

/// A cuda_backend changes none of the exchanges and transfers of its host backend.
template <class Host, class Ops>
inline constexpr bool only_forwards<cuda::cuda_backend<Host, Ops>> = only_forwards<Host>;

}  // namespace hvcore::detail
