// Data-parallel training for any framework: reduces a model's gradients over all ranks while the
// backward pass is still running. docs/training.md shows a training loop.
#pragma once

#include <cmath>
#include <concepts>
#include <cstddef>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/detail/os/cpu_set.hpp>
#include <hvcore/detail/support/floating_point.hpp>
#include <hvcore/detail/training/arithmetic.hpp>
#include <hvcore/detail/training/gradient_table.hpp>
#include <hvcore/training/parameters.hpp>

namespace hvcore {

/// The options of a gradient_reducer. All but `stream` and `overlap` must be equal on all ranks.
struct reducer_options {
  /// The prefix of the names of the reducer's calls. If it is empty, a name is generated, and all
  /// ranks must then construct their reducers in the same order.
  std::string name{};

  /// How the ranks' gradients are combined: `average`, `sum` or `adasum`.
  reduce_op op = reduce_op::average;

  /// Each rank's gradients are multiplied by this before the reduction.
  double prescale = 1;

  /// The reduced gradients are multiplied by this.
  double postscale = 1;

  /// The `hvcore::compression` with which gradients are transferred.
  detail::compression_choice compression{};

  /// The number of backward passes whose gradients add up in one step. A gradient is complete when
  /// it has been marked this often. With 0 it may be marked any number of times, and is not sent
  /// before finish().
  std::size_t passes_per_step = 1;

  /// If this is set, the reduced gradients are scaled down so that the 2-norm of all of them
  /// together is at most this. A norm that is not finite causes no scaling.
  std::optional<double> max_norm{};

  /// Whether each rank gets the reduced gradient of only its own shard of every parameter, and
  /// updates only that shard. The optimizer must then work element by element.
  bool sharded = false;

  /// On a GPU, the stream that produces the gradients and updates the values.
  cuda_stream stream = nullptr;

  /// Whether a gradient is sent as soon as it is complete, instead of by finish(). The default is
  /// to do so, except where the reduction could only interrupt the backward pass: when the
  /// gradients are in host memory, all ranks are on one host, and this rank is bound to one core.
  std::optional<bool> overlap{};
};

/// Keeps a model's gradients in a fusion buffer, and reduces each as soon as it is complete.
///
/// In each step, the caller writes to gradient(), calls mark_ready(), and then calls step().
/// A parameter is identified by its index in the list that the constructor was given, and an index
/// outside that list throws usage_error. Every rank must call the functions that are described as
/// collective, which throw what the communicator's calls throw.
///
/// Several threads may call mark_ready() at once. Any other function needs exclusive use of the
/// reducer. The communicator and the parameters' values must outlive the reducer.
template <class Backend, class Space = typename communicator<Backend>::space>
class gradient_reducer {
 public:
  /// Gives every rank the values of rank 0, and gradients of zero. It is collective.
  /// Throws mismatch_error if the ranks' parameters or options differ, and usage_error if an option
  /// is invalid or a parameter that is not frozen cannot be trained.
  gradient_reducer(communicator<Backend>& comm, std::vector<parameter> parameters,
                   reducer_options options = {})
      : comm_(comm),
        options_(std::move(options)),
        arithmetic_(comm, options_.stream),
        table_(std::move(parameters)),
        rank_counts_(size() + 2) {
    options_.name = options_.name.empty() ? comm.unique_name("model") : options_.name;
    options_.overlap = options_.overlap.value_or(gains_by_overlap());
    check_arguments();
    detail::check_all_have(comm, options_.name, std::vector{describe_options()});
    broadcast_parameters(comm, table_.parameters(),
                         {.name = options_.name, .stream = options_.stream});
    allocate_gradients();
  }

  /// Returns the number of parameters, including frozen and shared ones.
  [[nodiscard]] std::size_t size() const { return table_.parameters().size(); }

  /// Returns the options, with `name` and `overlap` filled in.
  [[nodiscard]] const reducer_options& options() const { return options_; }

  /// Returns the fusion buffer that holds the gradients.
  [[nodiscard]] const fusion_buffer<Space>& buffer() const { return buffer_; }

  /// Returns a parameter's gradient, which is contiguous and has the value's type and extents. Do
  /// not read or write it between its last mark of a step and finish().
  /// Throws usage_error if the parameter is frozen.
  [[nodiscard]] const any_view& gradient(std::size_t index) const {
    return table_.entry(index).buffered;
  }

  /// Reports that a backward pass has written gradient(index), or added to it. A gradient that
  /// several parameters share is complete when all of them have been marked. Marking a frozen
  /// parameter does nothing. Throws usage_error after `passes_per_step` marks in one step.
  void mark_ready(std::size_t index) {
    if (!table_.is_frozen(index)) {
      mark(index, gradient(index));
    }
  }

  /// Marks a gradient that lies in the caller's memory during this step. It is reduced and clipped
  /// there, which is quicker than copying it. The memory must stay valid until step(), discard() or
  /// zero_gradients() returns, or else outlive the reducer.
  ///
  /// Throws usage_error if `elsewhere` is neither laid out like gradient(index) nor its flat form,
  /// if it overlaps another such gradient, or if an earlier mark of this step gave other memory.
  void mark_ready(std::size_t index, const any_view& elsewhere) {
    if (!table_.is_frozen(index)) {
      mark(index, table_.as_external_gradient(index, elsewhere));
    }
  }

  /// Returns the reduced gradient after finish(). It lies in the memory that this rank gave to
  /// mark_ready(), if it gave any, and otherwise in gradient().
  [[nodiscard]] const any_view& result(std::size_t index) const {
    return table_.entry(index).current;
  }

  /// Returns whether this rank has marked the parameter's gradient in the current step.
  [[nodiscard]] bool is_marked(std::size_t index) const { return table_.is_marked(index); }

  /// Ends the step: sends the remaining gradients, waits for all reductions, and clips. A gradient
  /// that this rank has not marked counts as zeros. It is collective.
  /// Returns the norm before clipping if `max_norm` is set. Throws mismatch_error if another rank
  /// calls discard() instead.
  std::optional<double> finish() {
    end_step(outcome::finished);
    norm_ = options_.max_norm ? std::optional(clip(*options_.max_norm)) : std::nullopt;
    is_finished_ = true;
    return norm_;
  }

  /// Ends the step without a result, and zeroes the gradients. It is collective.
  /// Throws mismatch_error if another rank calls finish() instead.
  void discard() {
    end_step(outcome::discarded);
    zero_gradients();
  }

  /// Returns whether any rank marked the parameter's gradient in the step that finish() has ended.
  /// If no rank did, the caller should skip the parameter's update.
  [[nodiscard]] bool was_used(std::size_t index) const {
    return rank_counts_[table_.original_of(index)] != 0;
  }

  /// Returns the range of a parameter's elements that this rank updates, counted in row-major
  /// order. Unless `sharded` is set, that is all of them.
  [[nodiscard]] row_range shard(std::size_t index) const {
    const std::size_t count = gradient(index).size();
    return options_.sharded ? shard_rows(count, comm_.rank(), comm_.size()) : row_range{0, count};
  }

  /// If `sharded` is set, gives every rank the shards of the values that the other ranks have
  /// updated. It is collective.
  void gather_values() {
    is_finished_ = false;
    for (const std::size_t index : table_.trained()) {
      if (was_used(index)) {
        start_gathering(index);
      }
    }
    wait();
  }

  /// Zeroes the gradients in the fusion buffer, and forgets all marks. Call it between steps.
  /// Throws usage_error if a gradient is complete and its step has not ended.
  void zero_gradients() {
    if (has_complete_gradient_ || !requests_.empty()) {
      detail::raise<usage_error>(
          {"gradients are being reduced; call finish() or discard() before zeroing them"});
    }
    is_finished_ = false;
    arithmetic_.zero({buffer_.data(), buffer_.used()});
    table_.forget_marks();
    for (const std::size_t index : table_.trained()) {
      table_.entry(index).current = gradient(index);
    }
  }

  /// Takes a whole step, and returns what finish() returns. It is collective.
  ///
  /// It calls finish(), unless the caller has just done so. Then it calls
  /// `update(index, value, gradient)` for each parameter that any rank used, and only once for
  /// parameters that are shared. If `sharded` is set, both views are flat and cover this rank's
  /// shard. Last, it does what gather_values() and zero_gradients() do.
  template <std::invocable<std::size_t, const any_view&, const any_view&> Update>
  std::optional<double> step(Update update) {
    const std::optional<double> norm = is_finished_ ? norm_ : finish();
    for (const std::size_t index : table_.trained()) {
      if (was_used(index)) {
        update(index, own_part(value_of(index), index), own_part(result(index), index));
        start_gathering(index);
      }
    }
    wait();
    zero_gradients();
    return norm;
  }

 private:
  enum class outcome : bool { finished, discarded };

  [[nodiscard]] const any_view& value_of(std::size_t index) const {
    return table_.parameters()[index].value;
  }

  [[nodiscard]] bool gains_by_overlap() const {
    return detail::is_device_space<Space> || comm_.local_size() != comm_.size() ||
           detail::cpu_set::allowed().count() > 1;
  }

  void check_arguments() const {
    const reduce_op op = options_.op;
    if (op != reduce_op::average && op != reduce_op::sum && op != reduce_op::adasum) {
      detail::raise<usage_error>({"gradients take average, sum or adasum, not ", to_string(op)});
    }
    if (const double limit = options_.max_norm.value_or(1); detail::is_nan(limit) || limit <= 0) {
      detail::raise<usage_error>({"max_norm is ", limit, "; expected more than 0"});
    }
    for (const parameter& each : table_.parameters()) {
      if (!each.frozen) {
        detail::check_trainable(each, detail::is_device_space<Space>, options_.sharded);
      }
    }
  }

  /// Describes the options that must agree, but that negotiation would not compare.
  [[nodiscard]] std::string describe_options() const {
    return detail::concat({"max_norm ", options_.max_norm.value_or(0),
                           options_.sharded ? " and shards" : " and no shards"});
  }

  void allocate_gradients() {
    std::size_t bytes = 0;
    for (const std::size_t index : table_.trained()) {
      bytes += fusion_buffer<Space>::bytes_for(value_of(index));
    }
    buffer_ = comm_.template make_fusion_buffer<Space>(bytes, {.name = options_.name + " buffer"});
    for (const std::size_t index : table_.trained()) {
      const parameter& owner = table_.parameters()[index];
      detail::gradient_entry& entry = table_.entry(index);
      entry.buffered = buffer_.allocate_like(owner.value);
      entry.current = entry.buffered;
      entry.gradient_name = options_.name + " gradient/" + owner.name;
      entry.value_name = options_.name + " value/" + owner.name;
    }
  }

  void mark(std::size_t index, const any_view& place) {
    const std::lock_guard lock(mutex_);
    is_finished_ = false;
    if (table_.mark(index, place, options_.passes_per_step)) {
      has_complete_gradient_ = true;
      if (options_.overlap.value_or(false)) {
        send(index);
      }
    }
  }

  /// Returns this rank's shard of a parameter's value or gradient, or all of it without `sharded`.
  [[nodiscard]] any_view own_part(const any_view& whole, std::size_t index) const {
    const row_range part = shard(index);
    std::byte* const first =
        static_cast<std::byte*>(whole.data()) + part.first * whole.element().size;
    return options_.sharded ? whole.rebind(first, part.count) : whole;
  }

  void send_the_rest(outcome own) {
    for (const std::size_t index : table_.trained()) {
      detail::gradient_entry& entry = table_.entry(index);
      rank_counts_[index] = is_marked(index) ? 1 : 0;
      // discard() sends zeros in place of an external gradient, because the exception that led to
      // it may have freed the caller's memory.
      if (!is_marked(index) || (own == outcome::discarded && !entry.is_sent)) {
        entry.current = entry.buffered;
        arithmetic_.zero(
            {static_cast<std::byte*>(entry.buffered.data()), entry.buffered.size_bytes()});
      }
      if (!entry.is_sent) {
        send(index);
      }
    }
  }

  /// Completes all reductions of the step. A discarded step needs that too, since other ranks may
  /// already have sent gradients.
  void end_step(outcome own) {
    has_complete_gradient_ = false;
    try {
      send_the_rest(own);
    } catch (...) {
      table_.forget_marks();
      throw;
    }
    table_.forget_marks();
    float& finishers = rank_counts_[size()];
    float& discarders = rank_counts_[size() + 1];
    finishers = own == outcome::finished ? 1 : 0;
    discarders = 1 - finishers;
    requests_.push_back(
        comm_.allreduce_async(tensor_view(rank_counts_), {.name = options_.name + " users"}));
    wait();
    if (finishers != 0 && discarders != 0) {
      detail::raise<mismatch_error>(
          {"ranks disagree about ", detail::in_quotes(options_.name),
           ": some have finished a step that others have discarded; call discard() on all"});
    }
  }

  void send(std::size_t index) {
    detail::gradient_entry& entry = table_.entry(index);
    const reducer_options& how = options_;
    // A shard needs only a reducescatter. But only allreduce can compress, and Adasum computes its
    // coefficients over a whole tensor.
    if (how.sharded && how.compression == compression::none && how.op != reduce_op::adasum) {
      requests_.push_back(comm_.reducescatter_async(
          detail::flattened(entry.current), own_part(entry.current, index),
          {entry.gradient_name, how.op, how.prescale, how.postscale, how.stream}));
    } else {
      requests_.push_back(comm_.allreduce_async(
          entry.current,
          {entry.gradient_name, how.op, how.prescale, how.postscale, how.compression, how.stream}));
    }
    entry.is_sent = true;
  }

  void start_gathering(std::size_t index) {
    if (options_.sharded) {
      const any_view& value = value_of(index);
      requests_.push_back(comm_.allgather_async(own_part(value, index), detail::flattened(value),
                                                {table_.entry(index).value_name, options_.stream}));
    }
  }

  void wait() {
    try {
      wait_all(requests_, options_.stream);
    } catch (...) {
      requests_.clear();
      throw;
    }
    requests_.clear();
  }

  /// Scales the reduced gradients down to `max_norm`, and returns their norm before that.
  double clip(double max_norm) {
    std::vector<any_view> parts;
    parts.reserve(table_.trained().size());
    for (const std::size_t index : table_.trained()) {
      parts.push_back(own_part(result(index), index));
    }
    double squared = arithmetic_.squared_norm(parts);
    if (options_.sharded) {
      comm_.allreduce(tensor_view(&squared, {}), {.name = options_.name + " norm"});
    }
    const double norm = std::sqrt(squared);
    if (norm > max_norm && detail::is_finite(norm)) {
      arithmetic_.scale(parts, max_norm / norm);
    }
    return norm;
  }

  communicator<Backend>& comm_;
  reducer_options options_;
  typename detail::arithmetic_in<Space>::type arithmetic_;
  fusion_buffer<Space> buffer_;

  std::mutex mutex_;  // Serializes concurrent calls of mark_ready().
  detail::gradient_table table_;
  bool has_complete_gradient_ =
      false;                    // A gradient of this step is complete, and may be in flight.
  bool is_finished_ = false;    // finish() has run, and step() has not used its result.
  std::optional<double> norm_;  // The result of that finish().

  // For each parameter, the number of ranks that marked it in the last step. Two more elements
  // count the ranks that finished the step, and those that discarded it.
  std::vector<float> rank_counts_;

  // The requests come last, so that they are destroyed before the memory that they use.
  std::vector<request> requests_;
};

}  // namespace hvcore
