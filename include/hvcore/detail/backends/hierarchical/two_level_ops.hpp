// The data collectives of a hierarchy, which work on host memory and GPU memory alike.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/backends/hierarchical/gatherer.hpp>
#include <hvcore/detail/backends/hierarchical/host_order_reducer.hpp>
#include <hvcore/detail/backends/hierarchical/reducer.hpp>
#include <hvcore/detail/backends/hierarchical/scatter_reducer.hpp>
#include <hvcore/detail/backends/hierarchical/short_reducescatter.hpp>
#include <hvcore/detail/transport/bruck_alltoall.hpp>
#include <hvcore/detail/transport/network_movement.hpp>

namespace hvcore::detail::hierarchical {

/// Splits each collective into an intra-host and an inter-host part (also called intra-node and
/// inter-node), so that the same data does not enter a host twice. It needs at least two hosts.
///
/// A rail is the ranks that have the same local rank, one on every host.
class two_level_ops final : public collective_ops {
 public:
  /// Returns the transfer size of a hierarchy. It spans several chunks, so that the pipeline of an
  /// allreduce runs for some time before it drains.
  static std::size_t transfer_size(const config& settings) {
    constexpr std::size_t longest = std::size_t{32} << 20;
    return settings.chunk_size != 0 ? std::min(4 * settings.chunk_size, longest) : longest;
  }

  /// `local` connects the ranks of this host, and `cross` connects all ranks. `message_size` is as
  /// in the backend_properties of `cross`.
  two_level_ops(collective_ops& local, collective_ops& cross, workspace& work,
                const host_layout& hosts, const config& settings, std::size_t message_size)
      : collective_ops(hosts.place()),
        local_(local),
        cross_(cross),
        work_(work),
        hosts_(hosts),
        rail_(rail_group(cross, hosts)),
        all_ranks_(cross),
        rails_(hosts.rail_count()),
        in_two_levels_(local, cross, work, hosts, settings, message_size),
        in_one_level_(local, cross, work, host_layout::one_rank_per_host(place()), settings,
                      message_size),
        on_one_rank_(work, hosts),
        gatherer_(local, cross, work, hosts),
        scatter_reducer_(local, cross, work, hosts),
        offsets_(hosts.neighbours().size() + 1) {}

  /// Every byte of an alltoall has one receiver, so two levels would save no traffic.
  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
    if (is_short_alltoall(hosts_.host_count(), largest)) {
      return bruck_alltoall(all_ranks_, work_, sends, receives, largest);
    }
    cross_.alltoall(sends, receives, largest);
  }

  /// The root broadcasts on its own host. Each rail then carries one share of the data to the other
  /// hosts, whose ranks allgather the shares.
  void broadcast(mutable_bytes data, int root) override {
    const std::size_t origin = hosts_.host_of(root);
    if (origin == hosts_.host()) {
      local_.broadcast(data, static_cast<int>(hosts_.local_rank_of(root)));
    }
    const std::size_t share = round_up(divide_up(data.size(), rails_), 1024);
    const mutable_bytes own = window(data, hosts_.local_rank() * share, share);
    network_broadcast(rail_, own, origin, share);
    if (origin != hosts_.host()) {
      for (std::size_t rail = 0; rail < offsets_.size(); ++rail) {
        offsets_[rail] = std::min(rail * share, data.size());
      }
      local_.allgather(own, data.data(), offsets_);
    }
  }

  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    gatherer_.allgather(input, output, offsets);
  }

  [[nodiscard]] bool reduces_segments() const override { return true; }

  void allreduce(const reduction& how, std::span<const segment> segments) override {
    (needs_one_level(how) ? in_one_level_ : in_two_levels_).allreduce(how, segments);
  }

  void reduce_payloads(const reduction& how, std::span<const std::byte* const> payloads,
                       std::byte* output, std::size_t count) override {
    on_one_rank_.reduce(how, payloads, output, count);
  }

  /// Sums floats in host memory, and quantises the partial sums that travel between hosts.
  void allreduce_with(const quantiser& kernels, const reduction& how,
                      std::span<const segment> segments) {
    in_two_levels_.allreduce(how, segments, &kernels);
  }

  void reducescatter(const reduction& how, std::span<const const_bytes> shards,
                     std::byte* output) override {
    if (short_reducescatter_.applies_to(shards)) {
      return short_reducescatter_.run(how, shards, output);
    }
    scatter_reducer_.reducescatter(how, shards, output);
  }

 private:
  collective_ops& local_;
  collective_ops& cross_;
  workspace& work_;
  const host_layout& hosts_;
  rank_group rail_;
  rank_group all_ranks_;
  std::size_t rails_;
  reducer in_two_levels_;
  reducer in_one_level_;
  host_order_reducer on_one_rank_;
  gatherer gatherer_;
  scatter_reducer scatter_reducer_;
  short_reducescatter short_reducescatter_{*this, hosts_.host_count()};
  std::vector<std::size_t> offsets_;
};

}  // namespace hvcore::detail::hierarchical
