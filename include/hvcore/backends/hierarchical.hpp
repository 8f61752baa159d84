// The backend for ranks on several hosts: shared memory within each host, and a network backend
// such as MPI, UCX or Gloo between hosts.
#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/detail/backends/hierarchical/two_level_transport.hpp>
#include <hvcore/detail/recovery/resizable_group.hpp>
#include <hvcore/detail/transport/forwarding_backend.hpp>

namespace hvcore {
namespace detail::hierarchical {

/// Returns a two_level_transport that is not yet connected. `cross` must wrap a delegating_backend.
std::unique_ptr<transport> make_two_level_transport(std::unique_ptr<transport> cross,
                                                    const local_recipe& recipe);

}  // namespace detail::hierarchical

/// The options of a hierarchical_backend. Each rank passes its own.
struct hierarchy_options {
  /// Ranks count as one host only if they can share memory and have the same domain. Passing the
  /// number of the rank's processor socket, for example, keeps shared memory within each socket.
  int domain = 0;

  /// The rank's GPU, if `Local` is a GPU backend. By default, local rank r takes the visible GPU
  /// `r % count`.
  std::optional<int> device{};
};

/// A backend in two levels. `Local` works within each host (intra-node), and is shm_backend or a
/// GPU backend over it. `Cross` works between hosts (inter-node). It connects all the ranks, and is
/// launched and configured just as if it were used alone. The backend finds out by itself which
/// ranks share a host.
///
/// Apart from the constructors, its member functions are the operations of <hvcore/backend.hpp>,
/// which are for a communicator to call.
template <std::derived_from<shm_backend> Local, delegating_backend Cross>
class hierarchical_backend : public detail::forwarding_backend {
 public:
  /// Uses a default-constructed `Cross`, which finds its group in the environment.
  hierarchical_backend()
    requires std::default_initializable<Cross>
      : hierarchical_backend(Cross()) {}

  /// Takes over `cross`, which must not be connected yet. This does not communicate.
  explicit hierarchical_backend(Cross cross, const hierarchy_options& options = {})
      : forwarding_backend(detail::hierarchical::make_two_level_transport(
            std::make_unique<detail::nested_transport_for<Cross>>(std::move(cross)),
            {&make_local, options.domain, options.device})),
        options_(options) {}

  backend_properties connect(const backend_context& context) { return target().connect(context); }

  std::unique_ptr<detail::device> connect_device(const detail::device_context& context)
    requires detail::device_backend<Local>
  {
    Local& local = local_level().wrapped();
    auto made = core().is_one_host() ? local.connect_device(context)
                                     : local.connect_device(core().levels_for(context));
    options_.device = made->ordinal();  // A subgroup stays on this GPU.
    return made;
  }

  /// Ranks can address each other's fusion buffers only if they are all on one host.
  shared_block allocate(std::size_t size) {
    return core().is_one_host() ? local_level().allocate(size) : cross_level().allocate(size);
  }

  hierarchical_backend split(std::span<const int> members)
    requires splitting_backend<Cross>
  {
    return hierarchical_backend(cross_level().wrapped().split(members), options_);
  }

  vote_result agree(bool vote, const shrink_options& options, const watchdog& watch)
    requires shrinking_backend<Cross>
  {
    return cross_level().wrapped().agree(vote, options, watch);
  }

  hierarchical_backend regroup(const watchdog& watch)
    requires shrinking_backend<Cross>
  {
    return hierarchical_backend(cross_level().wrapped().regroup(watch), options_);
  }

  detail::resizable_group* resizable()
    requires detail::resizable_backend<Cross>
  {
    return cross_level().wrapped().resizable();
  }

 private:
  /// This is the function that local_recipe::make describes.
  [[gnu::cold]] static std::unique_ptr<detail::transport> make_local(
      shm_group group, [[maybe_unused]] std::optional<int> device, const watchdog& watch,
      detail::function_ref<void()> check_all_hosts) {
    shm_backend host(std::move(group));
    host.rendezvous(watch, check_all_hosts);
    if constexpr (detail::device_backend<Local>) {
      return std::make_unique<detail::nested_transport_for<Local>>(Local(std::move(host), device));
    } else {
      return std::make_unique<detail::nested_transport_for<Local>>(Local(std::move(host)));
    }
  }

  detail::hierarchical::two_level_transport& core() {
    return static_cast<detail::hierarchical::two_level_transport&>(target());
  }

  detail::transport_for<Local>& local_level() {
    return static_cast<detail::transport_for<Local>&>(core().local());
  }

  detail::transport_for<Cross>& cross_level() {
    return static_cast<detail::transport_for<Cross>&>(core().cross());
  }

  hierarchy_options options_;
};

namespace detail {

template <class Local, class Cross>
inline constexpr bool only_forwards<hierarchical_backend<Local, Cross>> = true;

}  // namespace detail
}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/hierarchical_backend.hpp>
#endif
