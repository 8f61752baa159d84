// The two-level allgather.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/backends/hierarchical/proxy_table.hpp>
#include <hvcore/detail/backends/hierarchical/reducer.hpp>
#include <hvcore/detail/transport/network_movement.hpp>

namespace hvcore::detail::hierarchical {

/// Brings each rank's block to its proxy on every host. The proxies then pass the blocks on to the
/// other ranks of their hosts. Among a few hosts, the blocks go directly. Among many, they travel
/// along the rails, and only the ranks of the rails are proxies.
class gatherer {
 public:
  gatherer(collective_ops& local, collective_ops& cross, workspace& work, const host_layout& hosts)
      : work_(work),
        hosts_(hosts),
        rails_(hosts.rail_count()),
        most_on_a_host_(hosts.most_on_a_host()),
        uses_rails_(hosts.host_count() > most_direct_members),
        proxies_(hosts, uses_rails_ ? rails_ : hosts.neighbours().size()),
        this_host_(local),
        rail_(rail_group(cross, hosts)),
        all_ranks_(cross),
        rail_offsets_(hosts.host_count() + 1) {}

  void allgather(const_bytes input, std::byte* output, std::span<const std::size_t> offsets) {
    output_ = output;
    offsets_ = offsets;
    largest_ = largest_block(offsets);
    if (uses_rails_) {
      share_with_rails(input);
      for (std::size_t first = 0; first < most_on_a_host_; first += rails_) {
        gather_on_rails(first);
      }
    } else {
      send_to_proxies(input);
    }
    for (std::size_t step = 0; step < proxies_.steps() && this_host_.size() > 1; ++step) {
      pass_on(step);
    }
  }

 private:
  /// Returns a rank's place in the output. It is empty if there is no such rank.
  [[nodiscard]] mutable_bytes block_of(std::size_t rank) const {
    return rank < hosts_.size()
               ? mutable_bytes(output_ + offsets_[rank], output_ + offsets_[rank + 1])
               : mutable_bytes();
  }

  [[nodiscard]] mutable_bytes block_on(std::size_t host, std::size_t local_rank) const {
    const std::span<const int> ranks = hosts_.ranks_on(host);
    return local_rank < ranks.size() ? block_of(static_cast<std::size_t>(ranks[local_rank]))
                                     : mutable_bytes();
  }

  void send_to_proxies(const_bytes input) {
    const std::size_t self = all_ranks_.self();
    all_ranks_.alltoall(
        [&](std::size_t rank) { return hosts_.is_proxy_for(rank, self) ? input : const_bytes(); },
        [&](std::size_t rank) {
          return hosts_.is_proxy_for(self, rank) ? block_of(rank) : mutable_bytes();
        },
        largest_);
  }

  /// Puts each block of this host into the output of its proxy on this host.
  void share_with_rails(const_bytes input) {
    const std::size_t self = hosts_.local_rank();
    const auto block_from = [&](std::size_t local_rank) {
      return local_rank % rails_ == self ? block_on(hosts_.host(), local_rank) : mutable_bytes();
    };
    if (this_host_.size() == rails_) {
      return work_.copy_span(copy_direction::gather, input, block_from(self).data());
    }
    this_host_.alltoall(
        [&](std::size_t local_rank) { return local_rank == self % rails_ ? input : const_bytes(); },
        block_from, largest_);
  }

  /// Rail `r` gathers the block of the local rank `first + r` from each host that has such a rank.
  void gather_on_rails(std::size_t first) {
    const std::size_t hosts = hosts_.host_count();
    const auto block_from = [&](std::size_t host) {
      const std::size_t rail = hosts_.local_rank();
      return rail < rails_ ? block_on(host, first + rail) : mutable_bytes();
    };
    if (pattern_for(hosts, offsets_.back() / most_on_a_host_) == network_pattern::ring) {
      return ring_allgather(rail_, block_from, largest_);
    }
    // Each step sends a run of blocks, so they must lie side by side.
    for (std::size_t host = 0; host < hosts; ++host) {
      rail_offsets_[host + 1] = rail_offsets_[host] + block_from(host).size();
    }
    std::byte* const packed = work_.reserve(scratch::relay, rail_offsets_.back());
    const auto blocks = [&](std::size_t begin, std::size_t end) {
      return mutable_bytes(packed + rail_offsets_[begin], packed + rail_offsets_[end]);
    };
    work_.copy_span(copy_direction::scatter, block_from(hosts_.host()),
                    packed + rail_offsets_[hosts_.host()]);
    logarithmic_allgather(rail_, blocks, largest_);
    for (std::size_t host = 0; host < hosts; ++host) {
      work_.copy_span(copy_direction::gather, blocks(host, host + 1), block_from(host).data());
    }
  }

  /// Each proxy gives one block to the other ranks of this host.
  void pass_on(std::size_t step) {
    const auto block_from = [&](std::size_t proxy) {
      return block_of(proxies_.rank_for(proxy, step));
    };
    std::size_t largest = 0;
    for (std::size_t proxy = 0; proxy < this_host_.size(); ++proxy) {
      largest = std::max(largest, block_from(proxy).size());
    }
    this_host_.alltoall([&](std::size_t /*local_rank*/) { return block_from(hosts_.local_rank()); },
                        block_from, largest);
  }

  workspace& work_;
  const host_layout& hosts_;
  std::size_t rails_;
  std::size_t most_on_a_host_;
  bool uses_rails_;
  proxy_table proxies_;
  rank_group this_host_;
  rank_group rail_;
  rank_group all_ranks_;
  std::vector<std::size_t> rail_offsets_;

  // These describe the allgather that is in progress.
  std::byte* output_ = nullptr;
  std::span<const std::size_t> offsets_;
  std::size_t largest_ = 0;
};

}  // namespace hvcore::detail::hierarchical
