#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/backends/hierarchy/device_levels.hpp>
#include <hvcore/backends/hierarchy/exchange.hpp>
#include <hvcore/backends/hierarchy/link.hpp>
#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>

namespace hvcore {

struct hierarchy_options {
  /// Ranks share memory only if they can and have the same domain, such as their socket's number.
  int domain = 0;

  /// For a `Local` on GPUs. By default local rank r takes visible GPU `r % count`.
  std::optional<int> device{};
};

/// Ranks on many hosts: `Local` inside each and `Cross` between them. `Local` is shm_backend, or a
/// GPU backend over it; `Cross` joins all the ranks, and is started in its own way.
/// The member functions are those of <hvcore/backend.hpp>, for the communicator to call.
template <std::derived_from<shm_backend> Local, delegating_backend Cross>
class hierarchical_backend {
 public:
  hierarchical_backend()
    requires std::default_initializable<Cross>
      : hierarchical_backend(Cross()) {}

  explicit hierarchical_backend(Cross cross, const hierarchy_options& options = {})
      : options_(options), cross_(std::make_unique<cross_link>(std::move(cross))) {}

  [[gnu::cold]] backend_properties connect(const backend_context& context) {
    backend_properties properties = cross_->connect(context);
    try {
      levels_ = std::make_unique<levels>(*cross_, properties, context, options_);
    } catch (...) {
      const failure cause = detail::notice_of_failure(properties.place.rank);
      cross_->leave(&cause);
      throw;
    }
    const backend_properties& local = levels_->local_properties;
    properties.place = levels_->hosts.place();
    properties.crowded = properties.crowded || local.crowded;
    properties.transfer_size = detail::hierarchy::link::transfer_size(context.settings);
    properties.chunk_size = 0;
    if (is_one_host()) {
      properties.transfer_size = local.transfer_size;
      properties.pack_size = local.pack_size;
      properties.inline_size = local.inline_size;
    }
    return properties;
  }

  detail::owned<detail::device> connect_device(const detail::device_context& context)
    requires detail::device_backend<Local>
  {
    const detail::device_context inside{levels_->local_context, levels_->local_properties,
                                        levels_->local};
    Local& local = levels_->local.wrapped();
    const detail::hierarchy::device_levels both{context, inside, *cross_, levels_->hosts,
                                                [this] { check_peers(); }};
    auto made = is_one_host() ? local.connect_device(context) : local.connect_device(both);
    options_.device = made->ordinal();
    return made;
  }

  void start_exchange(const_bytes message) { levels_->control.start(message); }
  exchange_result poll_exchange() { return levels_->control.poll(); }
  bool exchange_requested() { return levels_->control.is_requested(); }
  std::vector<int> absent_ranks() { return levels_->control.absent(); }

  void idle(seconds limit) {
    levels_->control.idle(limit);
    if (levels_->control.is_crossing()) {
      levels_->local.wrapped().check_peers();
    }
  }

  void interrupt() {
    levels_->local.interrupt();
    cross_->interrupt();
  }

  void check_peers() {
    levels_->local.wrapped().check_peers();
    cross_->wrapped().check_peers();
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) {
    data().alltoall(sends, receives, largest);
  }

  void broadcast(mutable_bytes bytes, int root) { data().broadcast(bytes, root); }

  void allgather(const_bytes input, std::byte* output, std::span<const std::size_t> offsets) {
    data().allgather(input, output, offsets);
  }

  void allreduce(const reduction& how, std::span<const segment> segments) {
    data().allreduce(how, segments);
  }

  void reducescatter(const reduction& how, std::span<const const_bytes> shards, std::byte* output) {
    data().reducescatter(how, shards, output);
  }

  shared_block allocate(std::size_t size) {
    return is_one_host() ? levels_->local.allocate(size) : cross_->allocate(size);
  }

  hierarchical_backend split(std::span<const int> members)
    requires splitting_backend<Cross>
  {
    return hierarchical_backend(cross_->wrapped().split(members), options_);
  }

  vote_result agree(bool vote, const shrink_options& options, const watchdog& watch)
    requires shrinking_backend<Cross>
  {
    return cross_->wrapped().agree(vote, options, watch);
  }

  hierarchical_backend regroup(const watchdog& watch)
    requires shrinking_backend<Cross>
  {
    return hierarchical_backend(cross_->wrapped().regroup(watch), options_);
  }

  void leave(const failure* notice) {
    levels_->local.leave(notice);
    cross_->leave(notice);
  }

 private:
  using cross_link = detail::transport_for<Cross>;

  struct levels {
    levels(cross_link& cross, const backend_properties& world, const backend_context& context,
           const hierarchy_options& options)
        : token(cross.gather(detail::random_token()).front()),
          hosts(detail::find_hosts(world.place.rank, domain_token(options),
                                   [&](int own) { return cross.gather(own); })),
          local_context{context.settings, context.watch, hosts.neighbours()},
          local(meet_neighbours(cross, context.watch, options)),
          local_properties(local.connect(local_context)),
          control(local, cross.wrapped(), hosts),
          data(local, cross, work, hosts, context.settings) {
      cross.wrapped().delegate_exchanges(hosts.lane(0));
    }

    [[nodiscard]] std::uint64_t domain_token(const hierarchy_options& options) const {
      return detail::hasher(token).add(static_cast<std::uint64_t>(options.domain)).value();
    }

    Local meet_neighbours(cross_link& cross, const watchdog& watch,
                          const hierarchy_options& options) const {
      const topology place = hosts.place();
      shm_backend part(
          {place.local_rank, place.local_size, detail::concat({token, "/", hosts.host()}).str()});
      part.form_team(watch, [&] { cross.wrapped().check_peers(); });
      if constexpr (detail::device_backend<Local>) {
        return Local(std::move(part), options.device);
      } else {
        return Local(std::move(part));
      }
    }

    std::uint64_t token;
    detail::host_layout hosts;
    backend_context local_context;
    detail::transport_for<Local> local;
    backend_properties local_properties;
    detail::host_workspace work;
    detail::hierarchy::exchange<Cross> control;
    detail::hierarchy::link data;
  };

  [[nodiscard]] bool is_one_host() const { return levels_->hosts.host_count() == 1; }

  detail::data_link& data() {
    return is_one_host() ? static_cast<detail::data_link&>(levels_->local) : levels_->data;
  }

  hierarchy_options options_;
  std::unique_ptr<cross_link> cross_;
  std::unique_ptr<levels> levels_;
};

}  // namespace hvcore
