// Chooses how the members of a collective on a network send to each other. A member is a rank of a
// flat backend, or a host of a hierarchy.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace hvcore::detail {

enum class network_pattern : std::uint8_t {
  direct,       ///< Every member sends to every other. This takes the fewest steps and bytes.
  logarithmic,  ///< The distance between partners doubles with each step.
  ring,         ///< Every member sends only to the next, in a pipeline.
};

/// Up to this many members send directly. A ring that keeps the order of a sum would load its
/// busiest link with `members / (members - 1)` times the bytes, which matters with few members.
inline constexpr std::size_t most_direct_members = 8;

/// A shorter message is not worth a step of a ring.
inline constexpr std::size_t least_ring_message = std::size_t{8} << 10;

/// Returns the pattern for a collective whose result has `size` bytes. A ring takes a step for each
/// member to fill, and only long data makes up for that.
inline network_pattern pattern_for(std::size_t members, std::size_t size) {
  if (members <= most_direct_members) {
    return network_pattern::direct;
  }
  const bool is_long = size >= std::max(std::size_t{2} << 20, members * least_ring_message);
  return is_long ? network_pattern::ring : network_pattern::logarithmic;
}

/// Bruck's alltoall sends log2(members) / 2 padded blocks for each message that it saves. Up to
/// this length of a block, that costs less than the message.
inline constexpr std::size_t longest_bruck_block = 1024;

/// Returns whether an alltoall whose blocks have at most `largest` bytes takes logarithmic steps.
inline bool is_short_alltoall(std::size_t members, std::size_t largest) {
  return members > most_direct_members && largest != 0 && largest <= longest_bruck_block;
}

/// Returns the length of the messages in which `size` bytes go around a ring. There are many more
/// of them than members, so that the pipeline is full for most of the time.
inline std::size_t ring_message_size(std::size_t members, std::size_t size) {
  const std::size_t units = size / (8 * members) / least_ring_message;
  return std::clamp<std::size_t>(units, 1, 32) * least_ring_message;
}

}  // namespace hvcore::detail
