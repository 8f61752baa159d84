// A broadcast that is built from alltoalls.
#pragma once

#include <cstddef>

#include <hvcore/detail/support/buffer.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail {

/// Longer data is scattered and then allgathered.
inline constexpr std::size_t most_broadcast_whole = 16 << 10;

/// Describes a broadcast among some members, which are numbered from 0. They may be ranks or hosts.
struct broadcast_plan {
  std::size_t members;
  std::size_t self;
  std::size_t root;
  std::size_t longest;  ///< At least the length of the data, and the same for all who call.
};

/// Broadcasts `data` by calling `alltoall(send_to, receive_from, largest)` once or twice. Its first
/// two arguments are functions from a member's number to the bytes for or from that member.
///
/// The root sends short data to every member directly. It scatters long data, and the other members
/// then allgather the pieces among themselves, so that no member sends more than the data's length.
template <class Alltoall>
void scatter_allgather_broadcast(mutable_bytes data, const broadcast_plan& plan,
                                 const Alltoall& alltoall) {
  const bool scatters = plan.members > 2 && plan.longest > most_broadcast_whole;
  const std::size_t piece =
      scatters ? round_up(divide_up(plan.longest, plan.members - 1), cache_line) : plan.longest;
  const auto piece_of = [&](std::size_t member, bool is_moved) {
    const std::size_t index = member - (member > plan.root ? 1 : 0);
    return window(data, scatters ? index * piece : 0, is_moved && member != plan.root ? piece : 0);
  };
  const bool is_root = plan.self == plan.root;
  alltoall([&](std::size_t member) { return piece_of(member, is_root); },
           [&](std::size_t member) { return piece_of(plan.self, member == plan.root); }, piece);
  if (scatters) {
    const auto is_peer = [&](std::size_t member) {
      return !is_root && member != plan.root && member != plan.self;
    };
    alltoall([&](std::size_t member) { return piece_of(plan.self, is_peer(member)); },
             [&](std::size_t member) { return piece_of(member, is_peer(member)); }, piece);
  }
}

}  // namespace hvcore::detail
