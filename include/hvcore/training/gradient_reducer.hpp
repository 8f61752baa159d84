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
#include <hvcore/detail/training/gradient_memory.hpp>
#include <hvcore/detail/training/gradient_table.hpp>
#include <hvcore/detail/training/model_groups.hpp>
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
  /// together is at most this. A norm that is not finite causes no scaling. For a model that is
  /// split among ranks, see gradient_reducer::extend_norm().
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

/// Says what type a gradient_reducer's gradients have, and where they lie. By default each has the
/// type of its parameter, and lies in a fusion buffer that the reducer allocates. The ranks must
/// agree on each gradient's type, and on whether it is in that buffer.
struct gradient_storage {
  /// Whether parameters of a half type have gradients of type float.
  bool float_for_half = false;

  /// Gradients that the caller owns, and which must outlive the reducer. It allocates nothing for
  /// them, and treats them as its own: it zeroes them, and gradient() returns them.
  ///
  /// The list is empty, or has a view for each parameter, where `any_view()` stands for none. A
  /// view is contiguous, has the value's extents or is flat, and overlaps no other gradient or
  /// value. It has the value's type, or float if that is a half type. A frozen parameter's view is
  /// ignored.
  std::vector<any_view> views{};

  /// Whether the reducer allocates the gradients that are not in `views`. If not, pass each to
  /// mark_ready(). The reducer then allocates one only when a step ends without a mark of it, or is
  /// discarded before it was sent, and keeps that memory for later steps.
  bool allocate = true;
};

/// Keeps a model's gradients, and reduces each as soon as it is complete.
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
  /// Throws mismatch_error if the ranks' parameters, options or storage differ, and usage_error if
  /// an option or a view is invalid, or a parameter that is not frozen cannot be trained.
  gradient_reducer(communicator<Backend>& comm, std::vector<parameter> parameters,
                   reducer_options options = {}, const gradient_storage& storage = {})
      : comm_(comm),
        options_(std::move(options)),
        arithmetic_(comm, options_.stream),
        table_(std::move(parameters)),
        memory_(table_, arithmetic_),
        rank_counts_(size() + 2) {
    options_.name = options_.name.empty() ? comm.unique_name("model") : options_.name;
    options_.overlap = options_.overlap.value_or(gains_by_overlap());
    check_arguments();
    name_calls();
    memory_.plan(storage.float_for_half, storage.views, storage.allocate);
    detail::check_all_have(comm, options_.name, std::vector{describe_options()});
    broadcast_parameters(comm, table_.parameters(),
                         {.name = options_.name, .stream = options_.stream});
    detail::check_all_have(comm, options_.name, memory_.describe());
    memory_.allocate(comm, {.name = options_.name + " buffer"});
  }

  /// Makes the norm that `max_norm` limits also cover the gradients on the other ranks of `group`,
  /// which hold other parts of the model. Call it once for each way in which the model is split,
  /// in the same order on all ranks. It is collective, on `group`, on the groups of earlier calls
  /// and on the reducer's communicator. From then on finish(), step() and discard() are collective
  /// on `group` too. `group` must outlive the reducer, and must not be moved.
  ///
  /// `replicated` lists the parameters of which other ranks of `group` hold a copy, with the same
  /// name and the same gradient. Each counts once. The reducer does not add up their gradients.
  ///
  /// Throws usage_error if `max_norm` is not set, or if the norm already covers two ranks of
  /// `group`. Throws mismatch_error if the ranks disagree about `max_norm` or a replica, or if the
  /// call fails on another rank.
  template <class GroupBackend>
  void extend_norm(communicator<GroupBackend>& group,
                   const std::vector<std::size_t>& replicated = {}) {
    groups_.add(comm_, group, options_.max_norm, table_, replicated);
  }

  /// Returns the number of parameters, including frozen and shared ones.
  [[nodiscard]] std::size_t size() const { return table_.parameters().size(); }

  /// Returns the options, with `name` and `overlap` filled in.
  [[nodiscard]] const reducer_options& options() const { return options_; }

  /// Returns the fusion buffer, which holds the gradients that the constructor has allocated.
  [[nodiscard]] const fusion_buffer<Space>& buffer() const { return memory_.buffer(); }

  /// Returns a parameter's gradient, which is contiguous and has the value's extents. Do not read
  /// or write it between its last mark of a step and finish(). Throws usage_error if the parameter
  /// is frozen, or if gradient_storage gave it no memory.
  [[nodiscard]] const any_view& gradient(std::size_t index) const {
    const detail::gradient_entry& entry = table_.entry(index);
    if (entry.place == detail::default_place::none) {
      detail::reject_parameter(table_.parameters()[index],
                               {"has no gradient in the reducer, since gradient_storage::allocate "
                                "is false; pass yours to mark_ready()"});
    }
    return entry.by_default;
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
  /// if it overlaps another such gradient or a value that is trained, or if an earlier mark of this
  /// step gave other memory.
  void mark_ready(std::size_t index, const any_view& elsewhere) {
    if (!table_.is_frozen(index)) {
      mark(index, table_.as_external_gradient(index, elsewhere));
    }
  }

  /// Returns the reduced gradient after finish(). It lies in the memory that this rank gave to
  /// mark_ready(), if it gave any, and otherwise in gradient() or in memory of the reducer's.
  [[nodiscard]] const any_view& result(std::size_t index) const {
    const any_view& current = table_.entry(index).current;
    return current.data() != nullptr || current.empty() ? current : gradient(index);
  }

  /// Returns whether this rank has marked the parameter's gradient in the current step.
  [[nodiscard]] bool is_marked(std::size_t index) const { return table_.is_marked(index); }

  /// Ends the step: sends the remaining gradients, waits for all reductions, and clips. A gradient
  /// that this rank has not marked counts as zeros. It is collective.
  /// Returns the norm before clipping if `max_norm` is set. Throws mismatch_error if another rank
  /// calls discard() instead.
  std::optional<double> finish() {
    const double norm = end_step(outcome::finished);
    if (options_.max_norm) {
      norm_ = norm;
      if (norm > *options_.max_norm && detail::is_finite(norm)) {
        arithmetic_.scale(own_results_, *options_.max_norm / norm);
      }
    }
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
    const std::size_t count = table_.entry(index).by_default.size();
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

  /// Zeroes every gradient(), and forgets all marks. Call it between steps.
  /// Throws usage_error if a gradient is complete and its step has not ended.
  void zero_gradients() {
    if (has_complete_gradient_ || !requests_.empty()) {
      detail::raise<usage_error>(
          {"gradients are being reduced; call finish() or discard() before zeroing them"});
    }
    is_finished_ = false;
    memory_.zero_all();
    table_.forget_marks();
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

  void name_calls() {
    users_name_ = options_.name + " users";
    norm_name_ = options_.name + " norm";
    for (const std::size_t index : table_.trained()) {
      const std::string& name = table_.parameters()[index].name;
      table_.entry(index).gradient_name = options_.name + " gradient/" + name;
      table_.entry(index).value_name = options_.name + " value/" + name;
    }
  }

  void mark(std::size_t index, const any_view& written) {
    const std::lock_guard lock(mutex_);
    is_finished_ = false;
    if (table_.mark(index, written, options_.passes_per_step)) {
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
      // discard() sends zeros in place of a gradient that was given to mark_ready(), because the
      // exception that led to it may have freed that memory.
      if (!is_marked(index) || (own == outcome::discarded && !entry.is_sent)) {
        memory_.replace_by_zeros(entry);
      }
      if (!entry.is_sent) {
        send(index);
      }
    }
  }

  /// Completes all reductions of the step. A discarded step needs that too, since other ranks may
  /// already have sent gradients. Returns the norm if `max_norm` is set and the step is finished.
  double end_step(outcome own) {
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
    requests_.push_back(comm_.allreduce_async(tensor_view(rank_counts_), {.name = users_name_}));
    wait();
    // The other parts of the model learn of a discarded step too, or they would wait for its norm.
    const detail::step_summary whole =
        groups_.combine({.squared_norm = options_.max_norm && discarders == 0 ? squared_norm() : 0,
                         .any_finished = finishers != 0 ? 1U : 0U,
                         .any_discarded = discarders != 0 ? 1U : 0U});
    if (whole.any_finished != 0 && whole.any_discarded != 0) {
      detail::raise<mismatch_error>(
          {"ranks disagree about ", detail::in_quotes(options_.name),
           ": some have finished a step that others have discarded; call discard() on all"});
    }
    return std::sqrt(whole.squared_norm);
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

  /// Returns what the reduced gradients of this part of the model add to the squared norm, and
  /// lists this rank's shards of them in own_results_. It is collective if `sharded` is set.
  double squared_norm() {
    own_results_.clear();
    norm_weights_.clear();
    for (const std::size_t index : table_.trained()) {
      own_results_.push_back(own_part(result(index), index));
      norm_weights_.push_back(table_.entry(index).norm_weight);
    }
    double squared = arithmetic_.squared_norm(own_results_, norm_weights_);
    if (options_.sharded) {
      comm_.allreduce(tensor_view(&squared, {}), {.name = norm_name_});
    }
    return squared;
  }

  communicator<Backend>& comm_;
  reducer_options options_;
  typename detail::arithmetic_in<Space>::type arithmetic_;

  std::mutex mutex_;  // Serializes concurrent calls of mark_ready().
  detail::gradient_table table_;
  detail::gradient_memory<Space> memory_;
  bool has_complete_gradient_ = false;  // A gradient of this step may be in flight.
  bool is_finished_ = false;            // finish() has run, and step() has not used its result.
  std::optional<double> norm_;          // The result of that finish().

  // For each parameter, the number of ranks that marked it in the last step. Two more elements
  // count the ranks that finished the step, and those that discarded it.
  std::vector<float> rank_counts_;

  detail::model_groups groups_;

  // These are members so that a steady step allocates nothing.
  call_name users_name_;
  call_name norm_name_;
  std::vector<any_view> own_results_;
  std::vector<double> norm_weights_;

  // The requests come last, so that they are destroyed before the memory that they use.
  std::vector<request> requests_;
};

}  // namespace hvcore
