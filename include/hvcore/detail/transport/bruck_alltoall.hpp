// Bruck's alltoall among the members of a rank_group, which takes log2(members) steps.
#pragma once

#include <cstddef>
#include <span>

#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/transport/rank_group.hpp>

namespace hvcore::detail {

/// Sends `block_for(member)` to each member. `slots` has one slot for each member, and every block
/// is padded to the size of a slot. Afterwards slot `i` holds the block from `group.after(i)`.
///
/// `spare` is scratch memory as long as `slots`. `largest` is the size of a slot on the members. A
/// rank that belongs to no group passes the same `largest`, but empty blocks and slots.
inline void bruck_alltoall(rank_group& group, workspace& work,
                           function_ref<const_bytes(std::size_t)> block_for, mutable_bytes slots,
                           std::byte* spare, std::size_t largest) {
  const std::size_t members = group.size();
  const std::size_t slot_size = slots.size() / members;
  for (std::size_t slot = 0; slot < members; ++slot) {
    work.copy_span(copy_direction::scatter, block_for(group.before(slot)),
                   slots.data() + slot * slot_size);
  }
  // The block in slot `i` has `i` places to go. Each bit of `i` moves it in one step.
  for (std::size_t distance = 1; distance < members; distance *= 2) {
    const std::size_t run = distance * slot_size;  // The slots with this bit lie in runs.
    std::size_t size = 0;
    for (std::size_t first = run; first < slots.size(); first += 2 * run) {
      work.copy_span(copy_direction::gather, window(slots, first, run), spare + size);
      size += window(slots, first, run).size();
    }
    const mutable_bytes incoming(spare + size, size);
    group.shift(members - distance, {spare, size}, incoming, members / 2 * largest);
    for (std::size_t first = 0; first < size; first += run) {
      work.copy_span(copy_direction::scatter, window(incoming, first, run),
                     &slots[2 * first + run]);
    }
  }
}

/// Does collective_ops::alltoall() on a group of all ranks, in the scratch memory `relay`.
inline void bruck_alltoall(rank_group& all, workspace& work, std::span<const const_bytes> sends,
                           std::span<const mutable_bytes> receives, std::size_t largest) {
  const std::size_t size = all.size() * largest;
  std::byte* const slots = work.reserve(scratch::relay, 2 * size);
  const auto block_for = [&](std::size_t rank) { return sends[rank]; };
  bruck_alltoall(all, work, block_for, {slots, size}, slots + size, largest);
  for (std::size_t slot = 0; slot < all.size(); ++slot) {
    const mutable_bytes block = receives[all.after(slot)];
    work.copy_span(copy_direction::gather, {slots + slot * largest, block.size()}, block.data());
  }
}

}  // namespace hvcore::detail
