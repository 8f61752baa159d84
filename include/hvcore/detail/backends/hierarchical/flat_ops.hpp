// The data collectives of a network backend that is used alone. They are those of a hierarchy that
// has one rank on each host.
#pragma once

#include <cstddef>
#include <span>

#include <hvcore/detail/backends/hierarchical/reducer.hpp>
#include <hvcore/detail/backends/hierarchical/short_reducescatter.hpp>
#include <hvcore/detail/kernels/cpu/quantise.hpp>
#include <hvcore/detail/transport/bruck_alltoall.hpp>
#include <hvcore/detail/transport/host_workspace.hpp>
#include <hvcore/detail/transport/network_movement.hpp>

namespace hvcore::detail::hierarchical {

/// Builds the collectives on host memory from the alltoall of `links`, and uses nothing else of it.
class flat_ops final : public collective_ops {
 public:
  flat_ops(collective_ops& links, const config& settings, std::size_t message_size)
      : collective_ops(links.place()),
        links_(links),
        all_(links),
        reducer_(links, links, work_, host_layout::one_rank_per_host(links.place()), settings,
                 message_size) {}

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
    if (is_short_alltoall(ranks(), largest)) {
      return bruck_alltoall(all_, work_, sends, receives, largest);
    }
    links_.alltoall(sends, receives, largest);
  }

  void broadcast(mutable_bytes data, int root) override {
    network_broadcast(all_, data, static_cast<std::size_t>(root), data.size());
  }

  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    const auto blocks = [&](std::size_t first, std::size_t last) {
      return mutable_bytes(output + offsets[first], output + offsets[last]);
    };
    const auto block_of = [&](std::size_t rank) { return blocks(rank, rank + 1); };
    const std::size_t largest = largest_block(offsets);
    const network_pattern pattern = pattern_for(ranks(), offsets.back());
    if (pattern == network_pattern::direct) {
      return all_.alltoall([&](std::size_t /*rank*/) { return input; }, block_of, largest);
    }
    copy_bytes(block_of(self()).data(), input.data(), input.size());
    if (pattern == network_pattern::ring) {
      ring_allgather(all_, block_of, largest);
    } else {
      logarithmic_allgather(all_, blocks, largest);
    }
  }

  [[nodiscard]] bool reduces_segments() const override { return true; }

  void allreduce(const reduction& how, std::span<const segment> segments) override {
    reducer_.allreduce(how, segments);
  }

  void reducescatter(const reduction& how, std::span<const const_bytes> shards,
                     std::byte* output) override {
    if (short_reducescatter_.applies_to(shards)) {
      return short_reducescatter_.run(how, shards, output);
    }
    // This alltoall is not short, so it does not come back to alltoall() and its scratch memory.
    std::byte* const incoming = work_.reserve(scratch::relay, ranks() * shards[self()].size());
    all_.reducescatter_by_alltoall(work_, how, shards, incoming, output);
  }

  [[nodiscard]] bool crosses_network() const override { return ranks() > 1; }

  void allreduce_quantised(const reduction& how, std::span<const segment> segments) override {
    reducer_.allreduce(how, segments, &int8::kernels);
  }

 private:
  collective_ops& links_;
  host_workspace work_;
  rank_group all_;
  reducer reducer_;
  short_reducescatter short_reducescatter_{*this, ranks()};
};

}  // namespace hvcore::detail::hierarchical
