// The fast path of the blocking collectives. Queuing, negotiating and planning a call take longer
// than exchanging a cache line, so the commonest calls do without them.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <hvcore/detail/engine/collectives/context.hpp>
#include <hvcore/detail/engine/connection.hpp>
#include <hvcore/detail/engine/diagnostics/counters.hpp>
#include <hvcore/detail/engine/eager.hpp>
#include <hvcore/detail/engine/executor.hpp>
#include <hvcore/detail/engine/request_table.hpp>
#include <hvcore/detail/engine/validation.hpp>
#include <hvcore/detail/negotiation/lone_call.hpp>
#include <hvcore/detail/negotiation/negotiator.hpp>
#include <hvcore/detail/os/spin.hpp>

namespace hvcore::detail {

/// Runs a blocking call of at most one contiguous tensor, if this rank has no other call pending
/// and the other ranks answer at once with the same call. It sends the control message straight
/// from the caller's arguments, and records the call only afterwards.
///
/// The checks, the control message and the algorithm are the same as on the general path, which
/// takes the round over if the answer is late or different. The ranks therefore need not agree on
/// the path. Use it in this order: prepare(), start(), await_match(), and then run() or
/// hand_over().
class fast_path {
 public:
  [[gnu::cold]] fast_path(transport& peers, transfer_context& context, negotiator& calls,
                          counters& totals)
      : peers_(peers),
        context_(context),
        calls_(calls),
        totals_(totals),
        payloads_(context.ranks),
        crosses_network_(peers.crosses_network()) {
    op_.call.tensors.resize(1);
    op_.operands.resize(1);
    op_.operands[0] = {.owner = &op_, .signature = op_.call.tensors.data()};
    op_.splits.reserve(context.ranks);
  }

  /// Whether prepare() is worth calling. Where ranks outnumber cores, no answer comes at once.
  static bool applies_to(const call& request, const connection& connected) {
    const bool is_simple = request.inputs.size() == 1 || request.header.kind == collective::barrier;
    return is_simple && is_elementwise(request.header) && connected.gpu() == nullptr &&
           !connected.properties().crowded;
  }

  /// Returns whether the call can take the fast path. It has no effect that other ranks could see.
  bool prepare(const call& request, request_table& table) {
    if (!is_valid(request)) {
      return false;
    }
    const name_hashes name = hashes_of(request.name);
    call_hasher hash(request.header);
    fusion_registry::placement place;
    has_tensor_ = request.inputs.size() != 0;
    if (has_tensor_) {
      if (!take_tensor(request)) {
        return false;
      }
      hash.add_tensor(tensor().signature->element,
                      compared_extents(request.header.kind, *extents_));
      if (traits_of(request.header.kind).zero_copy) {
        place = table.fusion_buffers().find(tensor().input, tensor().output, tensor().size_bytes());
      }
    }
    if (!request.details.empty()) {
      hash.add_details(request.details);
    }
    call_.key = table.key_if_accepted(name);
    call_.digest = place ? place.added_to(hash.digest(name), 0) : hash.digest(name);
    tensor().peer_offsets = place ? place.buffer->peer_offsets : nullptr;
    owner_of_memory_ = place ? &place.buffer->block : nullptr;
    return call_.key != 0 && calls_.can_go_alone(call_);
  }

  /// Starts the round.
  void start(const call& request) {
    eager_offer offer;
    if (has_tensor_) {
      make_eager_offer(context_,
                       {.header = request.header,
                        .extents = *extents_,
                        .splits = request.splits,
                        .input = {tensor().input.data, tensor().size_bytes()},
                        .in_fusion_buffer = owner_of_memory_ != nullptr},
                       offer);
    }
    const const_bytes message = call_.compose(context_.rank, offer, message_.get());
    peers_.start_exchange(message);
    totals_.control_bytes += message.size() - offer.size();
    op_.call.header = request.header;
    op_.run = request.run;
    op_.result = request.result;
    const collective_traits& traits = traits_of(request.header.kind);
    const bool is_eager_allreduce = offer.is_made && traits.reduces && !traits.needs_rows;
    record_is_deferred_ = is_eager_allreduce && !crosses_network_;
    if (has_tensor_ && !record_is_deferred_) {
      record(request);  // Here its cost overlaps with the wait for the other ranks.
    }
  }

  /// Returns whether the round has matched the call within a short time.
  bool await_match(const call& request, request_table& table) {
    const exchange_result answer = poll_briefly();
    std::size_t offers = 0;
    if (answer.messages.empty() || !call_.is_matched_by(answer.messages, payloads_, offers)) {
      unmatched_ = answer;
      block_.reset();
      return false;
    }
    context_.set_eager_payloads(payloads_, offers);
    calls_.note_matched_alone(call_);
    op_.call.sequence = table.note_fast_path_call(call_.key);
    if (record_is_deferred_ && !context_.all_eager) {
      record(request);
    }
    return true;
  }

  /// Leaves an unmatched call to the general path, and returns the result of the last poll.
  [[nodiscard]] exchange_result hand_over() const { return unmatched_; }

  /// Whether run() will neither wait for another rank nor call the user's code.
  [[nodiscard]] bool is_immediate() const {
    return !has_tensor_ || (op_.result == nullptr && context_.has_eager_data(op_.call.header));
  }

  /// The caller must hold a standard_float_mode.
  void run() {
    if (has_tensor_) {
      const std::shared_ptr<const shared_block> kept = std::move(block_);
      operand* const only = &tensor();
      context_.was_zero_copy = false;
      run_on_host(context_, batch(&only, 1));
      totals_.count_batch(
          {.tensors = 1, .bytes = only->size_bytes(), .is_zero_copy = context_.was_zero_copy});
    }
    totals_.rounds += 1;
    totals_.cache_hits += call_.is_cached() ? 1 : 0;
    totals_.calls += 1;
    totals_.fast_path_calls += 1;
  }

 private:
  /// The engine's mutex is locked during the polls, so they must not go on for long. This is about
  /// the time of a round between hosts.
  static constexpr std::chrono::microseconds patience{25};

  /// Reading the clock takes as long as a poll of shared memory, and far less than one of a socket.
  static constexpr int polls_per_reading = 8;

  operand& tensor() { return op_.operands.front(); }

  /// An invalid call is left to the general path, which rejects it and tells the other ranks.
  [[nodiscard]] bool is_valid(const call& request) const {
    try {
      validate(request, context_.properties.place, nullptr);
      return true;
    } catch (const usage_error&) {
      return false;
    }
  }

  /// Notes what the control message needs. Returns false if the input is widened, or if it or the
  /// output is strided.
  bool take_tensor(const call& request) {
    const raw_view input = request.inputs[0];
    if (!input.where->is_contiguous() || request.is_widened(0, input.element.type)) {
      return false;
    }
    std::byte* output = nullptr;
    if (request.in_place) {
      output = request.has_outputs(context_.rank) ? input.data : nullptr;
    } else if (request.has_outputs(context_.rank)) {
      const raw_view given = request.outputs[0];
      if (!given.where->is_contiguous()) {
        return false;
      }
      output = given.data;
    }
    operand& own = tensor();
    own.count = input.where->count();
    own.kernels = input.kernels;
    own.input = {own.count != 0 ? input.data : nullptr};
    own.output = {own.count != 0 ? output : nullptr};
    op_.call.tensors.front().element = input.element;
    extents_ = &input.where->extents();
    return true;
  }

  /// Notes the rest of what an algorithm may read. An eager allreduce needs none of it, except on
  /// a network, where it may run out of memory and name the call.
  [[gnu::noinline]] void record(const call& request) {
    if (owner_of_memory_ != nullptr) {
      block_ = owner_of_memory_->lock();
    }
    overwrite(op_.call.tensors.front().extents, *extents_);
    op_.call.name.assign(request.name);
    op_.widening = request.widening;
    op_.layouts.clear();
    op_.splits.clear();
    for (const std::size_t split : request.splits) {
      op_.splits.push_back(split);
    }
  }

  exchange_result poll_briefly() {
    clock::time_point deadline{};
    for (int polls = 1;; ++polls) {
      if (const exchange_result answer = peers_.poll_exchange(); !answer.messages.empty()) {
        return answer;
      }
      if (polls < polls_per_reading) {
        continue;  // cpu_relax() would delay seeing an answer that arrives promptly.
      }
      if (polls % polls_per_reading != 0) {
        cpu_relax();
      } else if (const clock::time_point now = clock::now(); polls == polls_per_reading) {
        deadline = now + patience;
      } else if (now >= deadline || shares_core_with_waker) {
        return {};
      }
    }
  }

  transport& peers_;
  transfer_context& context_;
  negotiator& calls_;
  counters& totals_;
  aligned_memory message_{2 * cache_line + negotiator::max_eager_size};
  std::vector<eager_payload> payloads_;
  bool crosses_network_;

  // These describe the current call.
  lone_call call_;
  bool has_tensor_ = false;
  bool record_is_deferred_ = false;  // record() runs only if some rank sends no eager payload.
  const shape* extents_ = nullptr;
  const std::weak_ptr<const shared_block>* owner_of_memory_ = nullptr;  // Of a fusion buffer.
  std::shared_ptr<const shared_block> block_;  // Keeps a fusion buffer alive during the transfer.
  exchange_result unmatched_;
  operation op_;  // The request table does not know it.
};

}  // namespace hvcore::detail
