// A reduction that needs only data movement from the backend. Each rank receives one shard of every
// rank's array, and combines them in rank order. This works for any element type, and while some
// ranks are joined.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include <hvcore/detail/engine/collectives/context.hpp>

namespace hvcore::detail {

/// Divides an array among the contributors. It fills the context's `offsets`, and points its
/// `sends` at the shards.
inline void cut_into_shards(transfer_context& context, const operation& op, const_bytes array,
                            std::size_t element_size) {
  // A short array goes to few ranks, which saves messages.
  constexpr std::size_t least_bytes = 1024;
  const std::size_t count = array.size() / element_size;
  const std::size_t share =
      std::max(divide_up(count, context.contributor_count(op)) * element_size, least_bytes);
  context.offsets[0] = 0;
  for (std::size_t rank = 0; rank < context.ranks; ++rank) {
    const std::size_t length = op.contributes(static_cast<int>(rank)) ? share : 0;
    context.sends[rank] = window(array, context.offsets[rank], length);
    context.offsets[rank + 1] = context.offsets[rank] + context.sends[rank].size();
  }
}

/// Sends the shards in `sends` to the contributors. Afterwards the scratch memory `incoming` has
/// room for one shard of each contributor, in rank order, and `inputs` points to their values. If
/// there are few contributors, this rank's own values are not copied there.
inline void exchange_shards(transfer_context& context, const operation& op) {
  const bool takes_part = op.contributes(context.rank);
  const const_bytes own = takes_part ? context.sends[context.self] : const_bytes();
  std::byte* place =
      context.work().reserve(scratch::incoming, own.size() * context.contributor_count(op));
  const bool own_stays = context.contributor_count(op) <= max_scattered_inputs;
  std::size_t largest = 0;
  context.inputs.clear();
  for (std::size_t rank = 0; rank < context.ranks; ++rank) {
    const bool contributes = op.contributes(static_cast<int>(rank));
    context.receives[rank] = {place, contributes ? own.size() : 0};
    if (contributes) {
      largest = std::max(largest, context.sends[rank].size());
      context.inputs.push_back(rank == context.self && own_stays ? own.data() : place);
      place += own.size();
    }
    if (!contributes || !takes_part) {
      context.sends[rank] = {};
    }
  }
  if (own_stays) {
    context.receives[context.self] = {};
  }
  context.ops().alltoall(context.sends, context.receives, largest);
}

/// Reduces the shards in `sends`, and writes this rank's shard of the result to `output`.
inline void reduce_shards(transfer_context& context, const operation& op, const reduction& how,
                          std::byte* output) {
  exchange_shards(context, op);
  const std::size_t count = context.sends[context.self].size() / how.element.size;
  if (count != 0) {
    context.work().reduce(how, context.inputs, output, count);
  }
}

/// Completes `output`, of which each rank holds the shard that cut_into_shards() gave it.
inline void gather_shards(transfer_context& context, std::byte* output) {
  const const_bytes own(output + context.offsets[context.self],
                        output + context.offsets[context.self + 1]);
  context.ops().allgather(own, output, context.offsets);
}

}  // namespace hvcore::detail
