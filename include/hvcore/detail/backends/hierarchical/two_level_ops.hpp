// The data collectives of a hierarchy, which work on host memory and GPU memory alike.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/backends/hierarchical/host_order_reducer.hpp>
#include <hvcore/detail/backends/hierarchical/reducer.hpp>
#include <hvcore/detail/backends/hierarchical/short_reducescatter.hpp>
#include <hvcore/detail/transport/network_movement.hpp>

namespace hvcore::detail::hierarchical {

/// Splits each collective into an intra-host and an inter-host part (also called intra-node and
/// inter-node), so that the same data does not enter a host twice. It needs at least two hosts.
///
/// A rail is the ranks that have the same local rank, one on every host. On each host, every rank
/// of the group has one proxy rank, which sends or receives that rank's data for the whole host.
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
        this_host_(local),
        rail_(rail_group(cross, hosts)),
        all_hosts_(cross),
        rails_(hosts.rail_count()),
        in_two_levels_(local, cross, work, hosts, settings, message_size),
        in_one_level_(local, cross, work, host_layout::one_rank_per_host(place()), settings,
                      message_size),
        on_one_rank_(work, hosts),
        proxied_(this_host_.size()),
        shards_(this_host_.size()),
        offsets_(this_host_.size() + 1),
        rail_offsets_(hosts.host_count() + 1) {
    for (int rank = 0; rank < place().size; ++rank) {
      proxied_[hosts.local_rank_of(hosts.proxy_on(hosts.host(), rank))].push_back(
          static_cast<std::size_t>(rank));
    }
  }

  /// Every byte of an alltoall has one receiver, so two levels would save no traffic.
  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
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

  /// Each rank sends its block to its proxy on every host. The proxies then pass the blocks on to
  /// the other ranks of their hosts, one block from each proxy in a step.
  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    const auto block_of = [&](std::size_t rank) {
      return rank < ranks() ? mutable_bytes(output + offsets[rank], output + offsets[rank + 1])
                            : mutable_bytes();
    };
    if (hosts_.host_count() > most_direct_members && rails_ * hosts_.host_count() == ranks()) {
      allgather_on_rail(input, output, offsets);
    } else {
      all_hosts_.alltoall(
          [&](std::size_t rank) { return is_proxy_for(rank, self()) ? input : const_bytes(); },
          [&](std::size_t rank) { return block_of(is_proxy_for(self(), rank) ? rank : ranks()); },
          largest_block(offsets));
    }
    for (std::size_t step = 0; step < proxy_steps() && this_host_.size() > 1; ++step) {
      std::size_t largest = 0;
      for (std::size_t proxy = 0; proxy < this_host_.size(); ++proxy) {
        largest = std::max(largest, block_of(proxied_rank(proxy, step)).size());
      }
      this_host_.alltoall(
          [&](std::size_t) { return block_of(proxied_rank(hosts_.local_rank(), step)); },
          [&](std::size_t proxy) { return block_of(proxied_rank(proxy, step)); }, largest);
    }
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

  /// This is the allgather in reverse. On every host, a rank's proxy reduces the host's
  /// contributions to that rank's shard, and sends it the partial result. If partial results would
  /// lose accuracy in the element type, each rank gets the contributions unreduced instead.
  void reducescatter(const reduction& how, std::span<const const_bytes> shards,
                     std::byte* output) override {
    if (short_reducescatter_.applies_to(shards)) {
      return short_reducescatter_.run(how, shards, output);
    }
    const std::size_t own = shards[self()].size();
    const stages plan(how);
    if (needs_one_level(how) || plan.widens()) {
      const auto inputs =
          all_hosts_.exchange_shards(shards, work_.reserve(scratch::relay, ranks() * own));
      if (own != 0) {
        on_one_rank_.reduce(how, inputs, output, own / how.element.size);
      }
      return;
    }
    const std::size_t largest = std::ranges::max(shards, {}, &const_bytes::size).size();
    const std::size_t proxied = proxied_[hosts_.local_rank()].size();
    // There is one extra partial result, for the steps in which this rank is proxy for nobody.
    std::byte* const partials = work_.reserve(
        scratch::relay, (proxied + 1 + std::max(hosts_.host_count(), shards_.size())) * largest);
    std::byte* const incoming = partials + (proxied + 1) * largest;
    for (std::size_t step = 0; step < proxy_steps(); ++step) {
      for (std::size_t proxy = 0; proxy < shards_.size(); ++proxy) {
        const std::size_t rank = proxied_rank(proxy, step);
        shards_[proxy] = rank < ranks() ? shards[rank] : const_bytes();
      }
      this_host_.reducescatter(work_, plan.intra_host, shards_, incoming,
                               partials + std::min(step, proxied) * largest);
    }
    std::size_t sent = 0;
    all_hosts_.alltoall(
        [&](std::size_t rank) {
          return is_proxy_for(self(), rank)
                     ? const_bytes(partials + sent++ * largest, shards[rank].size())
                     : const_bytes();
        },
        [&](std::size_t rank) {
          return mutable_bytes(incoming + hosts_.host_of(static_cast<int>(rank)) * own,
                               is_proxy_for(rank, self()) ? own : 0);
        },
        largest);
    if (own != 0) {
      work_.reduce(plan.inter_host, rail_.arrays(incoming, own), output, own / how.element.size);
    }
  }

 private:
  /// Gives this rank the blocks of its rail. If all hosts have as many ranks, those are the blocks
  /// that it is proxy for.
  void allgather_on_rail(const_bytes input, std::byte* output,
                         std::span<const std::size_t> offsets) {
    const std::size_t hosts = hosts_.host_count();
    const std::size_t largest = largest_block(offsets);
    const auto block_of = [&](std::size_t host) {
      const auto rank = static_cast<std::size_t>(hosts_.ranks_on(host)[hosts_.local_rank()]);
      return mutable_bytes(output + offsets[rank], output + offsets[rank + 1]);
    };
    if (pattern_for(hosts, offsets.back() / rails_) == network_pattern::ring) {
      work_.copy_span(copy_direction::scatter, input, block_of(hosts_.host()).data());
      return ring_allgather(rail_, block_of, largest);
    }
    // Each step sends a run of blocks, so they must lie side by side.
    for (std::size_t host = 0; host < hosts; ++host) {
      rail_offsets_[host + 1] = rail_offsets_[host] + block_of(host).size();
    }
    std::byte* const packed = work_.reserve(scratch::relay, rail_offsets_.back());
    const auto blocks = [&](std::size_t first, std::size_t last) {
      return mutable_bytes(packed + rail_offsets_[first], packed + rail_offsets_[last]);
    };
    work_.copy_span(copy_direction::scatter, input, packed + rail_offsets_[hosts_.host()]);
    logarithmic_allgather(rail_, blocks, largest);
    for (std::size_t host = 0; host < hosts; ++host) {
      work_.copy_span(copy_direction::gather, blocks(host, host + 1), block_of(host).data());
    }
  }

  /// Returns whether the rank `proxy` is the proxy for `rank` on its own host.
  [[nodiscard]] bool is_proxy_for(std::size_t proxy, std::size_t rank) const {
    const auto candidate = static_cast<int>(proxy);
    return hosts_.proxy_on(hosts_.host_of(candidate), static_cast<int>(rank)) == candidate;
  }

  /// Returns the most ranks that any rank of this host is proxy for. Local rank 0 has the most.
  [[nodiscard]] std::size_t proxy_steps() const { return proxied_.front().size(); }

  /// Returns the rank that the local rank `proxy` acts for in a step, or ranks() if there is none.
  [[nodiscard]] std::size_t proxied_rank(std::size_t proxy, std::size_t step) const {
    return step < proxied_[proxy].size() ? proxied_[proxy][step] : ranks();
  }

  collective_ops& local_;
  collective_ops& cross_;
  workspace& work_;
  const host_layout& hosts_;
  rank_group this_host_;
  rank_group rail_;
  rank_group all_hosts_;
  std::size_t rails_;
  reducer in_two_levels_;
  reducer in_one_level_;
  host_order_reducer on_one_rank_;
  short_reducescatter short_reducescatter_{*this, hosts_.host_count()};
  std::vector<std::vector<std::size_t>> proxied_;  // For each local rank, its proxied ranks.
  std::vector<const_bytes> shards_;
  std::vector<std::size_t> offsets_;
  std::vector<std::size_t> rail_offsets_;
};

}  // namespace hvcore::detail::hierarchical
