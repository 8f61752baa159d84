#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include <hvcore/backends/hierarchy/reducer.hpp>
#include <hvcore/spaces/spread.hpp>

namespace hvcore::detail::hierarchy {

/// The data collectives in two levels, in any space, so that no byte enters a host twice. `local`
/// joins the ranks of this host, and `cross` all ranks. There are at least two hosts.
class link final : public data_link {
 public:
  /// Long enough for the pipeline to run for some time before it drains.
  static std::size_t transfer_size(const config& settings) {
    return settings.chunk_size != 0 ? std::min(4 * settings.chunk_size, longest) : longest;
  }

  link(data_link& local, data_link& cross, workspace& work, const host_layout& hosts,
       const config& settings)
      : data_link(hosts.place()),
        local_(local),
        cross_(cross),
        work_(work),
        hosts_(hosts),
        neighbours_(local, hosts.neighbours().size()),
        lane_(cross, ranks(), hosts.lane(hosts.local_rank())),
        everyone_(cross, ranks()),
        lanes_(hosts.lane_count()),
        in_two_levels_(local, cross, work, hosts, chunk_size(settings, hosts)),
        in_one_level_(local, cross, work, each_alone(hosts), chunk_size(settings, hosts)),
        clients_(neighbours_.size()),
        shards_(neighbours_.size()),
        offsets_(neighbours_.size() + 1) {
    for (int rank = 0; rank < place().size; ++rank) {
      clients_[hosts.local_rank_of(hosts.agent_on(hosts.host(), rank))].push_back(
          static_cast<std::size_t>(rank));
    }
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
    cross_.alltoall(sends, receives, largest);
  }

  /// Each lane takes its share from the root's host to the others.
  void broadcast(mutable_bytes data, int root) override {
    const std::size_t origin = hosts_.host_of(root);
    if (origin == hosts_.host()) {
      local_.broadcast(data, static_cast<int>(hosts_.local_rank_of(root)));
    }
    const std::size_t share = round_up(divide_up(data.size(), lanes_), 1024);
    const mutable_bytes own = window(data, hosts_.local_rank() * share, share);
    spread(own, {hosts_.host_count(), hosts_.host(), origin, share},
           [&](auto send_to, auto receive_from, std::size_t largest) {
             lane_.swap(send_to, receive_from, largest);
           });
    if (origin != hosts_.host()) {
      for (std::size_t lane = 0; lane < offsets_.size(); ++lane) {
        offsets_[lane] = std::min(lane * share, data.size());
      }
      local_.allgather(own, data.data(), offsets_);
    }
  }

  /// A rank sends its block to its agent on each host, who passes it round there.
  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    const auto block_of = [&](std::size_t rank) {
      return rank < ranks() ? mutable_bytes(output + offsets[rank], output + offsets[rank + 1])
                            : mutable_bytes();
    };
    const std::size_t largest = largest_block(offsets);
    everyone_.swap(
        [&](std::size_t rank) { return serves(rank, self()) ? input : const_bytes(); },
        [&](std::size_t rank) { return block_of(serves(self(), rank) ? rank : ranks()); }, largest);
    for (std::size_t turn = 0; turn < clients_.front().size() && neighbours_.size() > 1; ++turn) {
      std::size_t longest_now = 0;
      for (std::size_t agent = 0; agent < neighbours_.size(); ++agent) {
        longest_now = std::max(longest_now, block_of(client(agent, turn)).size());
      }
      neighbours_.swap([&](std::size_t) { return block_of(client(hosts_.local_rank(), turn)); },
                       [&](std::size_t agent) { return block_of(client(agent, turn)); },
                       longest_now);
    }
  }

  [[nodiscard]] bool reduces_segments() const override { return true; }

  void allreduce(const reduction& how, std::span<const segment> segments) override {
    (needs_one_level(how) ? in_one_level_ : in_two_levels_).allreduce(how, segments);
  }

  /// An allgather backwards: a rank's agent on each host reduces its shard there, and sends it.
  void reducescatter(const reduction& how, std::span<const const_bytes> shards,
                     std::byte* output) override {
    const std::size_t own = shards[self()].size();
    if (needs_one_level(how) || is_half_type(how.element.type)) {
      return everyone_.swap_and_reduce(work_, how, shards, self(),
                                       work_.reserve(scratch::relay, ranks() * own), output);
    }
    const stages plan(how);
    const std::size_t largest = std::ranges::max(shards, {}, &const_bytes::size).size();
    const std::vector<std::size_t>& served = clients_[hosts_.local_rank()];
    std::byte* const partials = work_.reserve(
        scratch::relay,
        (served.size() + 1 + std::max(hosts_.host_count(), shards_.size())) * largest);
    std::byte* const incoming = partials + (served.size() + 1) * largest;
    for (std::size_t turn = 0; turn < clients_.front().size(); ++turn) {
      for (std::size_t agent = 0; agent < shards_.size(); ++agent) {
        shards_[agent] =
            client(agent, turn) < ranks() ? shards[client(agent, turn)] : const_bytes();
      }
      neighbours_.reducescatter(work_, plan.inside, shards_, hosts_.local_rank(), incoming,
                                partials + std::min(turn, served.size()) * largest);
    }
    std::size_t sent = 0;
    everyone_.swap(
        [&](std::size_t rank) {
          return serves(self(), rank)
                     ? const_bytes(partials + sent++ * largest, shards[rank].size())
                     : const_bytes();
        },
        [&](std::size_t rank) {
          return mutable_bytes(incoming + hosts_.host_of(static_cast<int>(rank)) * own,
                               serves(rank, self()) ? own : 0);
        },
        largest);
    sum_.reduce(work_, plan.between, {incoming, own}, {hosts_.host_count(), own}, output);
  }

 private:
  static constexpr std::size_t longest = std::size_t{32} << 20;

  /// A message is long enough to be worth its latency, and a chunk short enough for the caches.
  static std::size_t chunk_size(const config& settings, const host_layout& hosts) {
    const std::size_t wanted =
        std::clamp<std::size_t>((hosts.lane_count() * hosts.host_count()) << 18,
                                std::size_t{1} << 20, std::size_t{8} << 20);
    return settings.chunk_size != 0 ? std::min(settings.chunk_size, wanted) : wanted;
  }

  static host_layout each_alone(const host_layout& hosts) {
    std::vector<int> labels(hosts.size());
    std::iota(labels.begin(), labels.end(), 0);
    return {hosts.rank(), labels};
  }

  [[nodiscard]] bool serves(std::size_t agent, std::size_t rank) const {
    const auto candidate = static_cast<int>(agent);
    return hosts_.agent_on(hosts_.host_of(candidate), static_cast<int>(rank)) == candidate;
  }

  /// The rank that a local one deals with in that turn, or ranks() if none.
  [[nodiscard]] std::size_t client(std::size_t agent, std::size_t turn) const {
    return turn < clients_[agent].size() ? clients_[agent][turn] : ranks();
  }

  data_link& local_;
  data_link& cross_;
  workspace& work_;
  const host_layout& hosts_;
  circle neighbours_;
  circle lane_;
  circle everyone_;
  spaced_reducer sum_;
  std::size_t lanes_;
  reducer in_two_levels_;
  reducer in_one_level_;
  std::vector<std::vector<std::size_t>> clients_;  // By local rank. The leader has the most.
  std::vector<const_bytes> shards_;
  std::vector<std::size_t> offsets_;
};

}  // namespace hvcore::detail::hierarchy
