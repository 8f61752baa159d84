// The algorithm of an allreduce, reduce or reducescatter whose inputs all came with the round.
#pragma once

#include <cstddef>

#include <hvcore/detail/engine/collectives/context.hpp>

namespace hvcore::detail {

/// Reduces `count` elements of every rank's input into `output`, starting at element `first`.
///
/// `kept_by(rank)` returns how many bytes before that range a rank has left out of its payload.
template <class Kept>
void reduce_eagerly(transfer_context& context, const operand& tensor, std::size_t first,
                    std::size_t count, std::byte* output, Kept kept_by) {
  const std::size_t offset = first * tensor.element_size();
  if (context.inputs.size() != context.ranks) {
    context.inputs.resize(context.ranks);
  }
  for (std::size_t rank = 0; rank < context.ranks; ++rank) {
    context.inputs[rank] =
        rank == context.self ? tensor.input.data + offset
                             : context.eager_payloads[rank].data.data() + (offset - kept_by(rank));
  }
  const reduction how{tensor.signature->element, context.rule_of(*tensor.owner),
                      tensor.kernels->reduce};
  context.ops().reduce_payloads(how, context.inputs, output, count);
}

/// Completes an allreduce or a reduce.
inline void reduce_eagerly(transfer_context& context, const operand& tensor) {
  if (tensor.output.data != nullptr) {
    reduce_eagerly(context, tensor, 0, tensor.count, tensor.output.data,
                   [](std::size_t /*rank*/) { return std::size_t{0}; });
  }
}

}  // namespace hvcore::detail
