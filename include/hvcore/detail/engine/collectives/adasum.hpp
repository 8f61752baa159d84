// The Adasum reduction.
#pragma once

#include <cstddef>

#include <hvcore/detail/engine/collectives/shards.hpp>

namespace hvcore::detail {

/// Rewrites the `offsets` of the shards, to give `size` bytes to each rank whose shard is not
/// empty.
inline void space_evenly_among_holders(transfer_context& context, std::size_t size) {
  std::size_t previous_end = 0;
  for (std::size_t rank = 0; rank < context.ranks; ++rank) {
    const bool holds_any = context.offsets[rank + 1] != previous_end;
    previous_end = context.offsets[rank + 1];
    context.offsets[rank + 1] = context.offsets[rank] + (holds_any ? size : 0);
  }
}

/// Replaces one whole tensor by the Adasum of all contributors' tensors.
///
/// Contributors pair up at distance 1, 2, 4 and so on; one without a partner moves up unchanged.
/// Each rank gets its shard of every contributor's tensor and runs the whole tree on that, so only
/// the dot products travel between levels, and the data travels as in any allreduce.
/// The time goes into the kernels, so this function is marked cold to save compile time.
[[gnu::cold, gnu::noinline]] inline void adasum(transfer_context& context, const operation& op,
                                                const reduction& how, const kernel_set* kernels,
                                                mutable_bytes data) {
  workspace& work = context.work();
  cut_into_shards(context, op, data, how.element.size);
  exchange_shards(context, op);
  const std::size_t bytes = context.sends[context.self].size();
  const std::size_t count = bytes / how.element.size;
  const std::size_t vectors = context.inputs.size();
  std::byte* const own_result = data.data() + context.offsets[context.self];
  std::byte* const shards = work.reserve(scratch::incoming, bytes * vectors);

  for (std::size_t index = 0; index < vectors && count != 0; ++index) {
    work.scale(how, {.prescale = how.rule.prescale}, context.inputs[index], shards + index * bytes,
               count);
  }
  for (std::size_t distance = 1; distance < vectors; distance *= 2) {
    const auto pair_at = [&](std::size_t index) {
      std::byte* const left = shards + 2 * distance * index * bytes;
      return vector_pair{how.element.type, kernels, left, left + distance * bytes, count};
    };
    const std::size_t pairs = divide_up(vectors - distance, 2 * distance);
    const std::size_t stride = pairs * sizeof(dot_products);
    space_evenly_among_holders(context, stride);
    std::byte* const all = work.reserve(scratch::spare, context.offsets.back());
    std::byte* const own = all + context.offsets[context.self];
    for (std::size_t index = 0; index < pairs && count != 0; ++index) {
      work.dot(pair_at(index), own + index * sizeof(dot_products));
    }
    context.ops().allgather({own, count != 0 ? stride : 0}, all, context.offsets);
    for (std::size_t index = 0; index < pairs && count != 0; ++index) {
      work.adasum(pair_at(index), all + index * sizeof(dot_products),
                  context.offsets.back() / stride, stride);
    }
  }
  if (count != 0) {
    work.scale(how, {.postscale = how.rule.postscale}, shards, own_result, count);
  }
  cut_into_shards(context, op, data, how.element.size);  // The loop has overwritten `offsets`.
  gather_shards(context, data.data());
}

}  // namespace hvcore::detail
