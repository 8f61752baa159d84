// The two-level reducescatter.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/backends/hierarchical/proxy_table.hpp>
#include <hvcore/detail/backends/hierarchical/reducer.hpp>
#include <hvcore/detail/backends/hierarchical/stages.hpp>

namespace hvcore::detail::hierarchical {

/// Runs an allgather in reverse. On every host, a rank's proxy reduces the host's contributions to
/// that rank's shard, and sends it the partial result. Partial results of half types are floats.
class scatter_reducer {
 public:
  scatter_reducer(collective_ops& local, collective_ops& cross, workspace& work,
                  const host_layout& hosts)
      : work_(work),
        hosts_(hosts),
        proxies_(hosts, hosts.neighbours().size()),
        this_host_(local),
        rail_(rail_group(cross, hosts)),
        all_ranks_(cross),
        local_shards_(this_host_.size()) {}

  void reducescatter(const reduction& how, std::span<const const_bytes> shards, std::byte* output) {
    const std::size_t count = shards[all_ranks_.self()].size() / how.element.size;
    if (needs_one_level(how) || hosts_.host_count() == hosts_.size()) {
      std::byte* const incoming =
          work_.reserve(scratch::relay, hosts_.size() * count * how.element.size);
      return all_ranks_.reducescatter_by_alltoall(work_, how, shards, incoming, output);
    }
    const stages plan(how);
    prepare(plan, how.element.size, shards);
    for (std::size_t step = 0; step < proxies_.steps(); ++step) {
      reduce_on_host(plan, step);
    }
    exchange_partial_results();
    if (count == 0) {
      return;
    }
    work_.reduce(plan.inter_host, rail_.arrays(incoming_, count * wide_),
                 plan.widens() ? incoming_ : output, count);
    if (plan.widens()) {
      work_.convert(copy_direction::scatter, plan.narrowing, incoming_, output, count);
    }
  }

 private:
  /// Returns the bytes of a partial result for the shard of `rank`.
  [[nodiscard]] std::size_t partial_size(std::size_t rank) const {
    return shards_[rank].size() / narrow_ * wide_;
  }

  void prepare(const stages& plan, std::size_t element_size, std::span<const const_bytes> shards) {
    shards_ = shards;
    narrow_ = element_size;
    wide_ = plan.inter_host.element.size;
    largest_ = std::ranges::max(shards, {}, &const_bytes::size).size() / narrow_ * wide_;
    // There is one extra partial result, for the steps in which this rank is proxy for nobody.
    const std::size_t partials = proxies_.count_of(hosts_.local_rank()) + 1;
    const std::size_t incoming = std::max(hosts_.host_count(), this_host_.size());
    const std::size_t widened = plan.widens() ? this_host_.size() : 0;
    partials_ = work_.reserve(scratch::relay, (partials + incoming + widened) * largest_);
    incoming_ = partials_ + partials * largest_;
    widened_ = incoming_ + incoming * largest_;
  }

  /// Leaves one partial result on each proxy.
  void reduce_on_host(const stages& plan, std::size_t step) {
    for (std::size_t proxy = 0; proxy < this_host_.size(); ++proxy) {
      const std::size_t rank = proxies_.rank_for(proxy, step);
      const_bytes& shard = local_shards_[proxy];
      shard = rank < hosts_.size() ? shards_[rank] : const_bytes();
      if (plan.widens() && !shard.empty()) {
        std::byte* const floats = widened_ + proxy * largest_;
        work_.convert(copy_direction::gather, plan.widening, shard.data(), floats,
                      shard.size() / narrow_);
        shard = {floats, partial_size(rank)};
      }
    }
    const std::size_t index = std::min(step, proxies_.count_of(hosts_.local_rank()));
    this_host_.reducescatter(work_, plan.intra_host, local_shards_, incoming_,
                             partials_ + index * largest_);
  }

  /// Leaves each host's partial result for this rank in `incoming_`, in the order of the hosts.
  void exchange_partial_results() {
    const std::size_t self = all_ranks_.self();
    const std::size_t own = partial_size(self);
    std::size_t sent = 0;
    all_ranks_.alltoall(
        [&](std::size_t rank) {
          return hosts_.is_proxy_for(self, rank)
                     ? const_bytes(partials_ + sent++ * largest_, partial_size(rank))
                     : const_bytes();
        },
        [&](std::size_t rank) {
          return mutable_bytes(incoming_ + hosts_.host_of(static_cast<int>(rank)) * own,
                               hosts_.is_proxy_for(rank, self) ? own : 0);
        },
        largest_);
  }

  workspace& work_;
  const host_layout& hosts_;
  proxy_table proxies_;
  rank_group this_host_;
  rank_group rail_;
  rank_group all_ranks_;
  std::vector<const_bytes> local_shards_;

  // These describe the reducescatter that is in progress.
  std::span<const const_bytes> shards_;
  std::size_t narrow_ = 0;   // The size of an element in the shards.
  std::size_t wide_ = 0;     // The size of an element in partial results.
  std::size_t largest_ = 0;  // The size of the longest partial result.
  std::byte* partials_ = nullptr;
  std::byte* incoming_ = nullptr;
  std::byte* widened_ = nullptr;
};

}  // namespace hvcore::detail::hierarchical
