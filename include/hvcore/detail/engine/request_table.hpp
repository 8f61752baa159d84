// The request table owns the operations of a rank, from submission until their results are taken.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/engine/fusion_registry.hpp>
#include <hvcore/detail/engine/messages/message_checks.hpp>
#include <hvcore/detail/engine/operation.hpp>
#include <hvcore/detail/engine/validation.hpp>
#include <hvcore/detail/negotiation/digest.hpp>
#include <hvcore/detail/negotiation/mismatch.hpp>
#include <hvcore/detail/support/hash_table.hpp>

namespace hvcore::detail {

/// It reuses operations, so that a steady step allocates nothing. The engine's mutex guards it.
class request_table {
 public:
  request_table(const topology& place, std::size_t max_pending)
      : place_(place), max_pending_(max_pending) {}

  /// Validates a call and puts it in the inbox. If the call is invalid, this throws usage_error and
  /// queues a rejected call in its place, which gives the other ranks a mismatch_error.
  ///
  /// For a call on the GPU, `mark` points to the mark in its stream. The operation takes that mark,
  /// and leaves its previous one in exchange.
  operation& submit(const call& request, device* gpu, std::unique_ptr<stream_mark>* mark) {
    const name_hashes name = hashes_of(request.name);
    by_name_.prefetch(name.key);  // For enqueue().
    operation& op = vacant_operation();
    call_space space = call_space::host;
    try {
      check_room();
      validate(request, place_, gpu);
      if (mark != nullptr) {
        space = take_mark(op, request, gpu, *mark);
      }
    } catch (const usage_error& reason) {
      reject(request, name, reason.what());
    }
    describe(op, request, name, space);
    enqueue(op, request, name.key);
    return op;
  }

  /// Does for a send or a receive what submit() does. An invalid one leaves no trace, since the
  /// other ranks do not count this rank's messages.
  operation& submit_message(const call& request, device* gpu, std::unique_ptr<stream_mark>* mark) {
    check_message(request, gpu, mark != nullptr ? mark->get() : nullptr);
    operation& op = vacant_operation();
    const call_space space =
        mark != nullptr ? take_mark(op, request, gpu, *mark) : call_space::host;
    describe(op, request, {}, space);
    op.make_messenger = request.make_messenger;
    op.is_in_place = request.in_place;
    occupy(op, 2 * ++messages_);  // An even key is not a name's, so any number may share a name.
    message_inbox_.push(op);
    return op;
  }

  /// Throws usage_error if submit_message() would.
  void check_message(const call& request, const device* gpu, const stream_mark* mark) const try {
    check_room();
    validate_message(request, place_.size, gpu, mark);
  } catch (const usage_error& reason) {
    refuse_message(request, reason.what());
  }

  /// Returns the key that a call with this name would get now, or 0 if the table is full or the
  /// name is in use.
  [[nodiscard]] std::uint64_t key_if_accepted(const name_hashes& name) {
    const std::uint64_t key = name.key != 0 ? name.key : unnamed_key(joins_, sequence_ + 1);
    const bool is_free = in_use_ == 0 || (in_use_ < max_pending_ && by_name_.find(key) == nullptr);
    return is_free ? key : 0;
  }

  /// Counts a call that was matched without being submitted here, and returns its
  /// descriptor::sequence.
  std::uint64_t note_fast_path_call(std::uint64_t key) { return is_named(key) ? 0 : ++sequence_; }

  [[nodiscard]] operation_queue& inbox() { return inbox_; }
  [[nodiscard]] operation_queue& message_inbox() { return message_inbox_; }
  [[nodiscard]] fusion_registry& fusion_buffers() { return fusion_buffers_; }

  /// Whether the round loop has anything to take or to finish.
  [[nodiscard]] bool has_work() const { return unfinished_ != 0 || !rejection_note_.empty(); }

  [[nodiscard]] bool has_one_unfinished() const { return unfinished_ == 1; }

  /// A call whose name is already in use may have no counterpart on the other ranks, so it is not
  /// queued. It leaves this note instead, which the round loop takes and passes on to them.
  [[nodiscard]] std::string& rejection_note() { return rejection_note_; }

  /// Describes the last rejected call if the other ranks may not have heard of it yet.
  [[nodiscard]] std::string_view unannounced_rejection() const {
    return rejections_ != 0 || !rejection_note_.empty() ? std::string_view(last_rejection_) : "";
  }

  /// Rejected calls pile up if the other ranks never make their counterparts.
  [[nodiscard]] bool has_too_many_rejections() const { return rejections_ > max_rejections; }

  [[gnu::noinline]] void finish(operation& op) {
    op.state = operation::stage::finished;
    --unfinished_;
    by_name_.prefetch(op.key);  // For release().
    if (op.listener != nullptr) {
      std::exchange(op.listener, nullptr)->on_finished();
    }
    if (op.is_rejected()) {
      --rejections_;
      op.error = {};
      release(op);
    }
  }

  /// Frees the name and the memory of a finished operation.
  [[gnu::noinline]] void release(operation& op) {
    if (is_named(op.key) && !op.is_superseded) {
      by_name_.erase(op.key);
    }
    op.state = operation::stage::vacant;
    op.blocks.clear();
    op.was_cancelled = false;
    op.next = std::exchange(vacant_, &op);
    --in_use_;
  }

  [[gnu::cold]] void cancel_pending() {
    for (const std::unique_ptr<operation>& op : all_) {
      if (op->state == operation::stage::pending) {
        op->was_cancelled = true;
        finish(*op);
      }
    }
    inbox_.clear();
    message_inbox_.clear();
    rejection_note_.clear();
  }

 private:
  static constexpr std::size_t max_rejections = 1 << 16;

  void check_room() const {
    if (in_use_ - rejections_ >= max_pending_) {
      raise<usage_error>({max_pending_, " requests are outstanding, which is the limit, ",
                          "config::max_pending (HVCORE_MAX_PENDING)"});
    }
  }

  /// The operation stays vacant until enqueue(), so an exception before that leaks nothing.
  operation& vacant_operation() {
    if (vacant_ == nullptr) {
      add_operation();
    }
    return *vacant_;
  }

  [[gnu::cold]] void add_operation() {
    by_name_.reserve(all_.size() + 2);  // Then enqueue() cannot run out of memory.
    vacant_ = all_.emplace_back(std::make_unique<operation>()).get();
  }

  [[gnu::noinline]] static call_space take_mark(operation& op, const call& request, device* gpu,
                                                std::unique_ptr<stream_mark>& mark) {
    validate_stream(request, *mark);
    op.inputs_ready.swap(mark);
    op.stream = request.stream;
    if (request.result != nullptr) {
      request.result->gpu = gpu;
      request.result->stream = request.stream;
    }
    return op.inputs_ready->is_captured ? call_space::graph : call_space::gpu;
  }

  void describe(operation& op, const call& request, const name_hashes& name,
                call_space space = call_space::host) {
    op.call.header = request.header;
    op.call.header.space = space;
    op.last_batch = 0;
    op.call.name.assign(request.name);
    op.call.details.clear();
    if (!request.details.empty()) {
      append(op.call.details, {request.details});
    }
    op.splits.clear();
    for (const std::size_t split : request.splits) {
      op.splits.push_back(split);
    }
    op.codecs = request.codecs;
    op.widening = request.widening;
    op.run = request.run;
    op.lookups = request.lookups;
    op.action = request.action;
    op.result = request.result;
    op.own_timeout = request.own_timeout;
    op.layouts.clear();
    const std::size_t count = request.inputs.size();
    if (op.call.tensors.size() != count || op.operands.size() != count) {
      set_tensor_count(op, count);
    }
    call_hasher hash(op.call.header);
    for (std::size_t index = 0; index < count; ++index) {
      const raw_view input = request.inputs[index];
      tensor_signature& signature = op.call.tensors[index];
      signature.element = input.element;
      signature.widened_from = element_type::opaque;
      overwrite(signature.extents, input.where->extents());
      hash.add_tensor(input.element, compared_extents(request.header.kind, input.where->extents()));
      const endpoint from = op.make_endpoint(input);
      endpoint to;
      if (request.has_outputs(place_.rank)) {
        to = request.in_place ? from : op.make_endpoint(request.outputs[index]);
      }
      op.operands[index] = {.owner = &op,
                            .signature = &signature,
                            .kernels = input.kernels,
                            .count = input.where->count(),
                            .input = from,
                            .output = to};
      if (request.is_widened(index, input.element.type)) {
        widen(op, index, input);
        hash.add_details("widened");
      }
    }
    if (!request.details.empty() && !op.is_rejected()) {
      hash.add_details(request.details);
    }
    op.digest = op.call_digest = hash.digest(name);
    fusion_buffers_.place(op);
  }

  /// Turns tensor `index` into one of floats, whose `input` is converted when it is read.
  [[gnu::noinline]] static void widen(operation& op, std::size_t index, const raw_view& input) {
    op.call.tensors[index].element = element_of<float>;
    op.call.tensors[index].widened_from = input.element.type;
    operand& tensor = op.operands[index];
    tensor.kernels = op.widening != nullptr ? op.widening->for_float : nullptr;
    if (tensor.input.is_direct()) {
      tensor.input = op.make_widened_endpoint(input);
    }
  }

  [[gnu::noinline]] static void set_tensor_count(operation& op, std::size_t count) {
    op.call.tensors.resize(count);
    op.operands.resize(count);
  }

  /// Throws usage_error if the name is in use.
  void enqueue(operation& op, const call& request, std::uint64_t name_key) {
    if (name_key != 0) {
      operation*& holder_of_name = by_name_[name_key];
      if (holder_of_name != nullptr && !holder_of_name->is_rejected()) {
        op.blocks.clear();
        reject_duplicate(request);
      }
      if (holder_of_name != nullptr) {
        holder_of_name->is_superseded = true;
      }
      holder_of_name = &op;
    }
    occupy(op, name_key);
    if (op.is_join()) {
      // The ranks have made different numbers of unnamed calls, so all start counting again.
      ++joins_;
      sequence_ = 0;
    } else if (name_key == 0) {
      op.call.sequence = ++sequence_;
      op.key = unnamed_key(joins_, sequence_);
    }
    inbox_.push(op);
  }

  /// Makes the vacant operation a pending one.
  [[gnu::always_inline]] void occupy(operation& op, std::uint64_t key) {
    vacant_ = op.next;
    if (vacant_ != nullptr) {
      vacant_->prefetch_tensors();
      if (vacant_->next != nullptr) {
        vacant_->next->prefetch_record();
      }
    }
    ++in_use_;
    ++unfinished_;
    op.state = operation::stage::pending;
    op.is_superseded = false;
    op.call.sequence = 0;
    op.key = key;
  }

  [[noreturn, gnu::cold]] static void refuse_message(const call& request, std::string_view reason) {
    raise<usage_error>({traits_of(request.header.kind).name,
                        request.name.empty() ? "" : concat({" of ", in_quotes(request.name)}), ": ",
                        reason});
  }

  [[noreturn, gnu::cold]] void reject(const call& request, const name_hashes& name,
                                      std::string_view reason) {
    const std::string_view kind = traits_of(request.header.kind).name;
    const bool is_stand_in = request.header.kind == collective::rejected;
    const std::string details = is_stand_in ? concat({reason}) : concat({kind, ": ", reason});
    operation& op = vacant_operation();
    describe(op,
             {.header = {.kind = collective::rejected},
              .name = request.name.substr(0, max_name_length),
              .details = details},
             name);
    enqueue(op, request, name.key);
    ++rejections_;
    last_rejection_ = concat({kind, " of ", label_of(op.call), ": ", reason});
    raise<usage_error>({last_rejection_});
  }

  [[noreturn, gnu::cold]] void reject_duplicate(const call& request) {
    last_rejection_ =
        concat({traits_of(request.header.kind).name, " of ", in_quotes(request.name),
                ": the name is already in flight; wait for its request before using it again"});
    rejection_note_ = std::string_view(last_rejection_);
    raise<usage_error>({last_rejection_});
  }

  topology place_;
  std::size_t max_pending_;
  fusion_registry fusion_buffers_;

  std::vector<std::unique_ptr<operation>> all_;
  operation* vacant_ = nullptr;     // A stack that is linked through `next`.
  operation_queue inbox_;           // The round loop has yet to take these.
  operation_queue message_inbox_;   // The message loop has yet to take these.
  hash_table<operation*> by_name_;  // The latest call of each name that is in use.
  std::size_t in_use_ = 0;
  std::size_t unfinished_ = 0;
  std::size_t rejections_ = 0;
  std::uint64_t messages_ = 0;
  std::uint64_t joins_ = 0;
  std::uint64_t sequence_ = 0;  // The number of unnamed calls since the last join.
  std::string rejection_note_;
  std::string last_rejection_;
};

}  // namespace hvcore::detail
