// An operation is the engine's record of a call, from its submission until its result is taken.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <hvcore/any_view.hpp>
#include <hvcore/backend.hpp>
#include <hvcore/detail/interface/call.hpp>
#include <hvcore/detail/interface/completion_listener.hpp>
#include <hvcore/detail/kernels/cpu/stripes.hpp>
#include <hvcore/detail/negotiation/descriptor.hpp>
#include <hvcore/detail/negotiation/negotiator.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/os/suspension.hpp>
#include <hvcore/detail/transport/device.hpp>
#include <hvcore/detail/transport/workspace.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail {

struct operation;

/// One tensor of a call.
struct operand {
  operation* owner = nullptr;
  const tensor_signature* signature = nullptr;
  const kernel_set* kernels = nullptr;
  std::size_t count = 0;  ///< The number of elements in the input.
  endpoint input{};
  endpoint output{};
  const std::ptrdiff_t* peer_offsets = nullptr;  ///< See `segment`.

  [[nodiscard]] std::size_t element_size() const { return signature->element.size; }
  [[nodiscard]] std::size_t size_bytes() const { return count * element_size(); }
  [[nodiscard]] std::size_t input_bytes() const { return count * signature->input_element().size; }
  [[nodiscard]] std::size_t rows() const { return signature->extents[0]; }
  [[nodiscard]] std::size_t row_elements() const { return row_length(signature->extents); }
  [[nodiscard]] inline bool is_compressed() const;
};

struct operation : proposal {
  enum class stage : std::uint8_t { vacant, pending, finished };

  // These are set when the call is submitted.
  descriptor call;
  std::uint64_t call_digest = 0;  // Unlike proposal::digest, it ignores places in fusion buffers.
  std::vector<operand> operands;
  std::vector<std::size_t> splits;
  std::vector<layout> layouts;                              // Strided endpoints point to these.
  std::vector<std::shared_ptr<const shared_block>> blocks;  // These keep fusion buffers alive.
  const compression_kernels* codecs = nullptr;
  const widening_kernels* widening = nullptr;
  algorithm run = nullptr;
  const join_lookups* lookups = nullptr;
  const setup_action* action = nullptr;
  output_allocator* result = nullptr;
  std::unique_ptr<stream_mark> inputs_ready;   // It is used for a call on the GPU, and then reused.
  cuda_stream stream = nullptr;                // The stream in which that mark lies.
  messenger_factory make_messenger = nullptr;  // This and the next are set only for a message.
  bool is_in_place = false;
  seconds own_timeout{};
  clock::time_point submitted_at{};  // It is set only while the timeline is on.

  // These belong to the holder of the progress token until the call finishes.
  std::vector<int> contributors;  // The ranks that made the call, ascending; empty if all did.
  std::size_t operands_left = 0;
  clock::time_point waiting_since{};
  suspension_allowance suspensions;
  bool stall_reported = false;
  bool is_placeholder = false;  // A joined rank made it up, to take part in the others' call.
  bool was_cancelled = false;   // The communicator ended before the call finished.
  std::unique_ptr<failure> error;
  ticket last_batch = 0;  // The call's last batch on the GPU, which may outlast the call, or 0.

  // The engine's mutex guards these, except that `next` belongs to the owner of the queue it links.
  stage state = stage::vacant;
  operation* next = nullptr;
  completion_listener* listener = nullptr;
  bool is_superseded = false;   // It is a rejected call, and a later call has taken its name.
  int exceptions_at_start = 0;  // The number of uncaught exceptions when the request was made.

  [[nodiscard]] bool is_finished() const { return state == stage::finished; }
  [[nodiscard]] bool is_rejected() const { return call.header.kind == collective::rejected; }
  [[nodiscard]] bool is_message() const { return traits_of(call.header.kind).is_message; }
  [[nodiscard]] bool is_join() const { return call.header.kind == collective::join; }

  [[nodiscard]] bool has_own_timeout() const { return own_timeout > seconds::zero(); }

  [[nodiscard]] seconds timeout_or(seconds usual) const {
    return has_own_timeout() ? own_timeout : usual;
  }

  /// Returns the sentence that tells a user which limit this call has exceeded.
  [[nodiscard, gnu::cold]] std::string explain_timeout(seconds usual) const {
    return has_own_timeout()
               ? concat({"The time limit of the call is ", seconds_text(own_timeout.count()), "."})
               : timeout_advice(usual);
  }

  [[nodiscard]] bool contributes(int rank) const { return contributors.empty() || is_listed(rank); }

  /// The operations of a training step do not fit in the processor's caches, so loops over them
  /// prefetch in two stages: first the record, and a few iterations later what it points to.
  void prefetch_record() const { prefetch_for_read(this, sizeof(operation)); }

  void prefetch_tensors() const {
    __builtin_prefetch(call.tensors.data());
    __builtin_prefetch(operands.data());
  }

  endpoint make_endpoint(const raw_view& view) {
    if (view.where->count() == 0) {
      return {};
    }
    return {view.data, view.where->is_contiguous() ? nullptr : keep(*view.where)};
  }

  /// An input that has to be widened keeps its layout even if it is contiguous. It is thus never
  /// direct, and every algorithm reads it through transfer_context::load().
  endpoint make_widened_endpoint(const raw_view& view) { return {view.data, keep(*view.where)}; }

  [[gnu::cold, gnu::noinline]] void fail(failure::category kind, text_pieces message) {
    error = std::make_unique<failure>(make_failure(kind, -1, message));
  }

 private:
  [[nodiscard, gnu::noinline]] bool is_listed(int rank) const {
    return std::binary_search(contributors.data(), contributors.data() + contributors.size(), rank);
  }

  [[gnu::cold]] const layout* keep(const layout& where) {
    layouts.reserve(2 * call.tensors.size());  // Endpoints point to them, so they must not move.
    return &layouts.emplace_back(where);
  }
};

bool operand::is_compressed() const {
  return compresses(owner->call.header.compression, signature->element.type);
}

using operation_queue = intrusive_queue<operation, &operation::next>;

}  // namespace hvcore::detail
