#pragma once

#include <cstddef>

#include <hvcore/engine/collectives/shards.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// Adds up every rank's `products`, in rank order, so that all get the same bits.
inline void sum_over_ranks(transfer_context& context, const lean_vector<dot_products>& products) {
  const const_bytes own = bytes_of(products.data(), products.size());
  std::byte* const all = context.spare.reserve(own.size() * context.ranks);
  context.allgather_evenly(own, all);
  for (std::size_t pair = 0; pair < products.size(); ++pair) {
    dot_products sum;
    for (std::size_t rank = 0; rank < context.ranks; ++rank) {
      const auto part = load_unaligned<dot_products>(all + rank * own.size() + pair * sizeof(sum));
      sum = {sum.ab + part.ab, sum.aa + part.aa, sum.bb + part.bb};
    }
    products[pair] = sum;
  }
}

/// Adasum of one whole tensor, in place.
///
/// Contributors pair up at distance 1, 2, 4 and so on; one without a partner moves up unchanged.
/// Each rank gets its shard of every contributor's tensor and runs the whole tree on that, so only
/// the dot products travel between levels, and the data travels as in any allreduce.
/// The kernels do the work, so this is compiled for size.
[[gnu::cold, gnu::noinline]] inline void adasum(transfer_context& context, const operation& op,
                                                const reduction& how, const kernel_set* kernels,
                                                mutable_bytes data) {
  cut_into_shards(context, op, data, how.element.size);
  exchange_shards(context, op);
  const std::size_t bytes = context.sends[context.self].size();
  const std::size_t count = bytes / how.element.size;
  const std::size_t vectors = context.inputs.size();
  std::byte* const shards = context.incoming.reserve(bytes * vectors);
  const auto shard = [&](std::size_t index) { return shards + index * bytes; };

  for (std::size_t index = 0; index < vectors && count != 0; ++index) {
    scale_elements(how.kernel, {.prescale = how.rule.prescale}, context.inputs[index], shard(index),
                   count);
  }
  for (std::size_t distance = 1; distance < vectors; distance *= 2) {
    const std::size_t pairs = divide_up(vectors - distance, 2 * distance);
    context.products.assign(pairs, {});
    for (std::size_t pair = 0; pair < pairs && count != 0; ++pair) {
      const std::size_t left = 2 * distance * pair;
      context.products[pair] = kernels->dot(shard(left), shard(left + distance), count);
    }
    sum_over_ranks(context, context.products);
    for (std::size_t pair = 0; pair < pairs && count != 0; ++pair) {
      const std::size_t left = 2 * distance * pair;
      kernels->adasum(shard(left), shard(left + distance), count, context.products[pair]);
    }
  }
  cut_into_shards(context, op, data, how.element.size);  // The sums have reused `offsets`.
  if (count != 0) {
    scale_elements(how.kernel, {.postscale = how.rule.postscale}, shard(0),
                   data.data() + context.offsets[context.self], count);
  }
  gather_shards(context, data.data());
}

}  // namespace hvcore::detail
