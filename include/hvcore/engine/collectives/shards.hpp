// Reduction built from data movement alone: send each rank its shard, and let it combine all
// ranks' values in rank order. It serves any backend, any element type, and joined ranks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include <hvcore/engine/collectives/context.hpp>

namespace hvcore::detail {

/// Divides an array among the contributors: fills `offsets`, and points `sends` at the shards.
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

/// Delivers the shards in `sends` among the contributors. Afterwards `incoming` has a place for
/// each contributor, in rank order, and `inputs` points to each one's values of this rank's shard.
/// Among few ranks, this rank's own stay where they were.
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
  context.link().alltoall(context.sends, context.receives, largest);
}

/// Reduces the shards in `sends`; this rank's result goes to `output`.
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
  context.link().allgather(own, output, context.offsets);
}

}  // namespace hvcore::detail
