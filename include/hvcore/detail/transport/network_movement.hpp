// Allgather and broadcast among the members of a rank_group, by the network_pattern that suits.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/transport/network_pattern.hpp>
#include <hvcore/detail/transport/rank_group.hpp>
#include <hvcore/detail/transport/scatter_allgather_broadcast.hpp>

namespace hvcore::detail {

/// Returns the bytes of the blocks from `first` up to `last`.
using block_range = function_ref<mutable_bytes(std::size_t first, std::size_t last)>;

/// Completes an array of which each member holds its own block, in log2(members) steps. No block is
/// longer than `largest`, and the first belongs to the member `origin`.
///
/// Each step doubles the run of blocks that a member holds, which begins with its own. A run may
/// wrap around the end of the array, so a step is two transfers.
inline void logarithmic_allgather(rank_group& group, block_range blocks, std::size_t largest,
                                  std::size_t origin = 0) {
  const std::size_t members = group.size();
  const std::size_t own = group.before(origin);
  for (std::size_t held = 1; held < members; held *= 2) {
    const std::size_t count = std::min(held, members - held);
    const auto head = [&](std::size_t first) {
      return blocks(first, std::min(first + count, members));
    };
    const auto tail = [&](std::size_t first) {
      return blocks(0, std::max(first + count, members) - members);
    };
    const std::size_t from = (own + held) % members;
    group.start_shift(members - held, head(own), head(from), count * largest);
    group.start_shift(members - held, tail(own), tail(from), count * largest);
    group.finish();
    group.finish();
  }
}

/// Gives every member the block of every other, around a ring. The blocks may lie anywhere.
inline void ring_allgather(rank_group& group, function_ref<mutable_bytes(std::size_t)> block_of,
                           std::size_t largest) {
  for (std::size_t step = 0; step + 1 < group.size(); ++step) {
    group.shift(1, block_of(group.before(step)), block_of(group.before(step + 1)), largest);
  }
}

/// Returns the part of `data` that passes a point of a pipeline in `step`, if the first `size`
/// bytes pass there in step `delay`.
template <class Bytes>
Bytes message_at(Bytes data, std::size_t size, std::size_t step, std::size_t delay) {
  return step >= delay ? window(data, (step - delay) * size, size) : Bytes();
}

/// Passes `data` from the root around the ring, in a pipeline of messages.
inline void ring_broadcast(rank_group& group, mutable_bytes data, std::size_t root,
                           std::size_t longest) {
  const std::size_t size = ring_message_size(group.size(), longest);
  const std::size_t hops = group.before(root);
  const mutable_bytes outgoing = hops + 1 < group.size() ? data : mutable_bytes();
  const mutable_bytes incoming = hops != 0 ? data : mutable_bytes();
  for (std::size_t step = 0; step + 2 < divide_up(longest, size) + group.size(); ++step) {
    group.shift(1, message_at(outgoing, size, step, hops),
                message_at(incoming, size, step + 1, hops), size);
  }
}

/// Sends short data down a binomial tree. Longer data is scattered down the tree and then
/// allgathered, so that no member sends more than twice its length.
inline void tree_broadcast(rank_group& group, mutable_bytes data, std::size_t root,
                           std::size_t longest) {
  const std::size_t members = group.size();
  const bool scatters = longest > most_broadcast_whole;
  const std::size_t piece = divide_up(longest, members);
  const auto pieces = [&](std::size_t first, std::size_t last) {
    return window(data, first * piece, (last - first) * piece);
  };
  const std::size_t place = group.before(root);  // The tree numbers the members from the root.
  for (std::size_t span = std::bit_ceil(members) / 2; span != 0; span /= 2) {
    const auto subtree = [&](std::size_t top) {
      if (top % (2 * span) != span || top >= members) {
        return mutable_bytes();
      }
      return scatters ? pieces(top, top + span) : data;
    };
    group.shift(span, subtree(place + span), subtree(place), scatters ? span * piece : longest);
  }
  if (scatters) {
    logarithmic_allgather(group, pieces, piece, root);
  }
}

/// Copies the `data` of the member `root` to the others. `longest` is at least its length, and is
/// the same on all ranks that call.
inline void network_broadcast(rank_group& group, mutable_bytes data, std::size_t root,
                              std::size_t longest) {
  switch (pattern_for(group.size(), longest)) {
    case network_pattern::direct:
      return scatter_allgather_broadcast(data, {group.size(), group.self(), root, longest},
                                         [&](auto send_to, auto receive_from, std::size_t largest) {
                                           group.alltoall(send_to, receive_from, largest);
                                         });
    case network_pattern::logarithmic:
      return tree_broadcast(group, data, root, longest);
    case network_pattern::ring:
      return ring_broadcast(group, data, root, longest);
  }
}

}  // namespace hvcore::detail
