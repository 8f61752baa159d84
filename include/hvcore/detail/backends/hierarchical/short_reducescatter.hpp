// The reducescatter of short data among many hosts.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/transport/collective_ops.hpp>
#include <hvcore/detail/transport/network_pattern.hpp>

namespace hvcore::detail::hierarchical {

/// Runs an allreduce of which each rank keeps only its own shard. That takes logarithmic steps,
/// where a direct reducescatter would send a message to every host.
class short_reducescatter {
 public:
  short_reducescatter(collective_ops& ops, std::size_t hosts) : ops_(ops), hosts_(hosts) {}

  /// The answer is the same on all ranks, since they all have shards of the same sizes.
  [[nodiscard]] bool applies_to(std::span<const const_bytes> shards) const {
    return is_short_alltoall(hosts_, std::ranges::max(shards, {}, &const_bytes::size).size());
  }

  void run(const reduction& how, std::span<const const_bytes> shards, std::byte* output) {
    const auto self = static_cast<std::size_t>(ops_.place().rank);
    segments_.clear();
    for (std::size_t rank = 0; rank < shards.size(); ++rank) {
      if (const std::size_t count = shards[rank].size() / how.element.size; count != 0) {
        segments_.push_back({shards[rank].data(), rank == self ? output : nullptr, count});
      }
    }
    ops_.allreduce(how, segments_);
  }

 private:
  collective_ops& ops_;
  std::size_t hosts_;
  std::vector<segment> segments_;  // Kept for its capacity.
};

}  // namespace hvcore::detail::hierarchical
