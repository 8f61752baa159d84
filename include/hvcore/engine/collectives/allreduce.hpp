// Allreduce, and reduce, which is an allreduce whose result only the root wants.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include <hvcore/engine/collectives/adasum.hpp>
#include <hvcore/engine/collectives/context.hpp>
#include <hvcore/engine/collectives/shards.hpp>

namespace hvcore::detail {

inline bool is_compressed(const operand& tensor) {
  const element_type type = tensor.signature->element.type;
  return tensor.owner->call.header.wire != compression::none &&
         (type == element_type::float32 || type == element_type::float64);
}

/// Whether the backend reads and writes the tensors of `op` where they lie, however many they are.
inline bool reduces_segments(const transfer_context& context, const operation& op) {
  return op.contributors.empty() && op.call.header.op != reduce_op::adasum &&
         context.path_of(op).link->reduces_segments();
}

/// Reduces one batch. A tensor that the backend cannot take as it is goes through `staging`, where
/// it is made contiguous, and converted and scaled in the same pass.
class batch_reducer {
 public:
  batch_reducer(transfer_context& context, const operand& front)
      : context_(context),
        op_(*front.owner),
        kernels_(front.kernels),
        how_{front.signature->element, context.rule_of(op_)},
        by_segments_(reduces_segments(context, op_)),
        compressed_(is_compressed(front)) {
    if (compressed_) {
      switch_to_wire_type();
    }
    how_.kernel = kernels_ != nullptr ? kernels_->reduce : nullptr;  // Only for host memory.
  }

  /// Every rank's input came with its control message.
  void reduce_attachments(const operand& tensor) {
    if (tensor.output.data == nullptr) {
      return;
    }
    context_.inputs.resize(context_.ranks);
    for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
      context_.inputs[rank] = context_.attachments[rank].data();
    }
    how_.kernel(how_.rule, context_.inputs, std::span(&tensor.output.data, 1), tensor.count);
  }

  void reduce(const slice& part) {
    if (part.tensors.size() > 1 && !by_segments_ && is_floating(how_.element.type) &&
        !compressed_ && is_native()) {
      scale_while_staging();
    }
    const std::size_t staged = stage(part);
    if (context_.segments.empty()) {
      return;
    }
    if (by_segments_) {
      context_.was_mapped = context_.segments.front().peer_offsets != nullptr;
      context_.link().allreduce(how_, context_.segments);
    } else {
      // Everything is staged side by side, or there is one tensor.
      segment whole = context_.segments.front();
      whole.count = staged != 0 ? staged : whole.count;
      reduce_array(whole);
    }
    if (staged != 0) {
      unstage(part);
    }
  }

 private:
  [[gnu::cold]] void switch_to_wire_type() {
    const element_type own = how_.element.type;
    const bool is_float16 = op_.call.header.wire == compression::float16;
    how_.element = is_float16 ? element_of<float16> : element_of<bfloat16>;
    // The conversions scale, in full precision.
    packing_ = {own, how_.element.type, std::exchange(how_.rule.prescale, 1)};
    unpacking_ = {how_.element.type, own, std::exchange(how_.rule.postscale, 1)};
    if (op_.codecs != nullptr) {
      const codec& pair =
          own == element_type::float32 ? op_.codecs->for_float : op_.codecs->for_double;
      packing_.codec = pair.narrow;
      unpacking_.codec = pair.widen;
      kernels_ = op_.codecs->wire;
    }
  }

  /// A backend's own reduction cannot scale, and passes of their own would cost as much as staging.
  void scale_while_staging() {
    const element_type type = how_.element.type;
    const reduce_rule rule = std::exchange(how_.rule, {.op = how_.rule.op});
    packing_ = {.from = type, .to = type, .factor = rule.prescale, .scaler = how_.kernel};
    unpacking_ = packing_;
    unpacking_.factor = rule.postscale;
    unpacking_.divisor = rule.divisor;
  }

  /// An integer average needs a sum that is wider than its elements.
  [[nodiscard]] bool is_native() const {
    return op_.contributors.empty() && how_.rule.op != reduce_op::adasum &&
           (how_.rule.divisor == 1 || is_floating(how_.element.type)) &&
           context_.link().reduces_array(how_.element.type, how_.rule.op);
  }

  [[nodiscard]] bool is_staged(const slice& part, const operand& tensor) const {
    if (compressed_ || !tensor.input.is_direct()) {
      return true;
    }
    if (by_segments_) {
      return tensor.output.strided != nullptr;
    }
    return part.tensors.size() > 1 || !tensor.output.is_direct() ||
           how_.rule.op == reduce_op::adasum;
  }

  /// Lists the segments, and returns how many elements were staged.
  std::size_t stage(const slice& part) {
    std::size_t staged = 0;
    for (const operand* tensor : part.tensors) {
      staged += is_staged(part, *tensor) ? part.count_in(*tensor) : 0;
    }
    staging_ = staged != 0 ? context_.work().reserve(scratch::staging, staged * how_.element.size)
                           : nullptr;
    std::byte* next = staging_;
    context_.segments.clear();
    for (const operand* tensor : part.tensors) {
      const std::size_t count = part.count_in(*tensor);
      if (count != 0 && is_staged(part, *tensor)) {
        pack(*tensor, part.first, count, next);
        context_.segments.push_back({next, next, count});
        next += count * how_.element.size;
      } else if (count != 0) {
        const std::size_t offset = part.first * how_.element.size;
        std::byte* const output = tensor->output.data;
        context_.segments.push_back({tensor->input.data + offset,
                                     output != nullptr ? output + offset : nullptr, count,
                                     tensor->peer_offsets});
      }
    }
    return staged;
  }

  [[gnu::noinline]] void unstage(const slice& part) {
    const std::byte* next = staging_;
    for (const operand* tensor : part.tensors) {
      if (is_staged(part, *tensor)) {
        unpack(*tensor, part.first, part.count_in(*tensor), next);
        next += part.count_in(*tensor) * how_.element.size;
      }
    }
  }

  [[gnu::noinline]] void pack(const operand& tensor, std::size_t first, std::size_t count,
                              std::byte* to) {
    if (!packing_.changes_anything() || tensor.input.data == nullptr) {
      context_.load(tensor, first, count, to);
      return;
    }
    const std::byte* from = tensor.input.data + first * tensor.element_size();
    if (tensor.input.strided != nullptr) {
      std::byte* const contiguous =
          context_.work().reserve(scratch::spare, count * tensor.element_size());
      context_.load(tensor, first, count, contiguous);
      from = contiguous;
    }
    context_.work().convert(copy_direction::gather, packing_, from, to, count);
  }

  void unpack(const operand& tensor, std::size_t first, std::size_t count, const std::byte* from) {
    if (!unpacking_.changes_anything() || tensor.output.data == nullptr) {
      context_.store(tensor, first, count, from);
      return;
    }
    const bool is_direct = tensor.output.is_direct();
    std::byte* const to =
        is_direct ? tensor.output.data + first * tensor.element_size()
                  : context_.work().reserve(scratch::spare, count * tensor.element_size());
    context_.work().convert(copy_direction::scatter, unpacking_, from, to, count);
    if (!is_direct) {
      context_.store(tensor, first, count, to);
    }
  }

  [[gnu::noinline]] void reduce_array(const segment& array) {
    const std::size_t bytes = array.count * how_.element.size;
    if (how_.rule.op == reduce_op::adasum) {
      adasum(context_, op_, how_, kernels_, {array.output, bytes});
    } else if (is_native()) {
      reduce_natively(array);
    } else {
      cut_into_shards(context_, op_, {array.input, bytes}, how_.element.size);
      reduce_shards(context_, op_, how_, array.output + context_.offsets[context_.self]);
      gather_shards(context_, array.output);
    }
  }

  void reduce_natively(const segment& array) {
    const reduce_rule& rule = how_.rule;
    const call_header& header = op_.call.header;
    const int root = header.kind == collective::reduce ? header.root : all_ranks;
    const std::byte* input = array.input;
    if (rule.prescale != 1) {
      context_.work().scale(how_, {.prescale = rule.prescale}, input, array.output, array.count);
      input = array.output;
    }
    context_.link().reduce_array(input, array.output, array.count, how_.element.type, rule.op,
                                 root);
    if (rule.divisor != 1 || rule.postscale != 1) {
      context_.work().scale(how_, {.divisor = rule.divisor, .postscale = rule.postscale},
                            array.output, array.output, array.count);
    }
  }

  transfer_context& context_;
  const operation& op_;
  const kernel_set* kernels_;  // Of the type that travels, as is `how_`.
  reduction how_;
  bool by_segments_;
  bool compressed_;
  conversion packing_{};
  conversion unpacking_{};
  std::byte* staging_ = nullptr;
};

inline void run_allreduce(transfer_context& context, batch tensors) {
  const operand& front = *tensors.front();
  batch_reducer reducer(context, front);
  if (context.all_attached) {
    reducer.reduce_attachments(front);
    return;
  }
  const bool needs_whole_tensor = front.owner->call.header.op == reduce_op::adasum;
  for_each_slice(tensors, needs_whole_tensor ? SIZE_MAX : context.path->transfer_size,
                 [&](const slice& part) { reducer.reduce(part); });
}

}  // namespace hvcore::detail
