// Allreduce, and reduce, which is an allreduce whose result only the root wants.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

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
         context.link.reduces_segments();
}

/// Reduces one batch. A tensor that the backend cannot take as it is goes through `staging`, where
/// it is made contiguous and, for compression, converted and scaled.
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
    how_.kernel = kernels_ != nullptr ? kernels_->reduce : nullptr;  // A joined rank has none.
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
    const std::size_t staged = stage(part);
    if (context_.segments.empty()) {
      return;
    }
    if (by_segments_) {
      context_.was_mapped = context_.segments.front().peer_offsets != nullptr;
      context_.link.allreduce(how_, context_.segments);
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
    const bool is_float = how_.element.type == element_type::float32;
    const bool is_float16 = op_.call.header.wire == compression::float16;
    how_.element = is_float16 ? element_of<float16> : element_of<bfloat16>;
    how_.rule.prescale = how_.rule.postscale = 1;  // The conversions scale, in full precision.
    if (op_.codecs != nullptr) {
      codec_ = is_float ? op_.codecs->for_float : op_.codecs->for_double;
      kernels_ = op_.codecs->wire;
    }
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
    staging_ = staged != 0 ? context_.staging.reserve(staged * how_.element.size) : nullptr;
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
    const std::size_t size = tensor.element_size();
    const double factor = op_.call.header.prescale;
    if (!compressed_) {
      tensor.input.load(size, first, count, to);
    } else if (tensor.input.is_direct()) {
      codec_.narrow(tensor.input.data + first * size, to, count, factor);
    } else if (tensor.input.data != nullptr) {
      std::byte* const contiguous = context_.spare.reserve(count * size);
      tensor.input.load(size, first, count, contiguous);
      codec_.narrow(contiguous, to, count, factor);
    }
  }

  void unpack(const operand& tensor, std::size_t first, std::size_t count, const std::byte* from) {
    const std::size_t size = tensor.element_size();
    const double factor = op_.call.header.postscale;
    if (!compressed_) {
      tensor.output.store(size, first, count, from);
    } else if (tensor.output.is_direct()) {
      codec_.widen(from, tensor.output.data + first * size, count, factor);
    } else if (tensor.output.data != nullptr) {
      std::byte* const contiguous = context_.spare.reserve(count * size);
      codec_.widen(from, contiguous, count, factor);
      tensor.output.store(size, first, count, contiguous);
    }
  }

  [[gnu::noinline]] void reduce_array(const segment& array) {
    const std::size_t bytes = array.count * how_.element.size;
    // An integer average needs a sum that is wider than its elements.
    const bool native_is_right =
        op_.contributors.empty() && (how_.rule.divisor == 1 || is_floating(how_.element.type));
    if (how_.rule.op == reduce_op::adasum) {
      adasum(context_, op_, how_, kernels_, {array.output, bytes});
    } else if (native_is_right && context_.link.reduces_array(how_.element.type, how_.rule.op)) {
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
      scale_elements(how_.kernel, {.prescale = rule.prescale}, input, array.output, array.count);
      input = array.output;
    }
    context_.link.reduce_array(input, array.output, array.count, how_.element.type, rule.op, root);
    if (rule.divisor != 1 || rule.postscale != 1) {
      scale_elements(how_.kernel, {.divisor = rule.divisor, .postscale = rule.postscale},
                     array.output, array.output, array.count);
    }
  }

  transfer_context& context_;
  const operation& op_;
  const kernel_set* kernels_;  // Of the type that travels, as is `how_`.
  reduction how_;
  bool by_segments_;
  bool compressed_;
  codec codec_{};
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
  for_each_slice(tensors, needs_whole_tensor ? SIZE_MAX : context.properties.transfer_size,
                 [&](const slice& part) { reducer.reduce(part); });
}

}  // namespace hvcore::detail
