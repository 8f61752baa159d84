#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/platform/cpu_set.hpp>
#include <hvcore/training/arithmetic.hpp>
#include <hvcore/training/parameters.hpp>

namespace hvcore {

/// All but `stream` and `overlap` must be the same on every rank.
struct reducer_options {
  /// Before the names of its calls. Without one, ranks make their reducers in the same order.
  std::string name{};

  reduce_op op = reduce_op::average;  ///< Or sum, or adasum.
  double prescale = 1;
  double postscale = 1;
  detail::compression_choice compression{};  ///< A `hvcore::compression`.

  /// A gradient is sent when it has been marked this often. With 0 it may be marked any number of
  /// times, and is sent by finish().
  std::size_t passes_per_step = 1;

  /// The reduced gradients are scaled down so that the 2-norm of all together is at most this.
  std::optional<double> max_norm{};

  /// Each rank gets the reduced gradient of its own shard of every parameter, and updates that.
  bool sharded = false;

  /// The one that produces the gradients and updates the values, on a GPU.
  cuda_stream stream = nullptr;

  /// Whether a gradient is sent when it is ready, and not by finish(). By default it is, unless
  /// that would only take turns with the backward pass: on the CPU of one host, bound to one core.
  std::optional<bool> overlap{};
};

/// Keeps a model's gradients in a fusion buffer, and reduces each as soon as it is ready.
/// Parameters go by their place in the list. Several threads may call mark_ready() at once, and one
/// at a time anything else. The communicator and the values must outlive it.
template <class Backend, class Space = typename communicator<Backend>::space>
class gradient_reducer {
 public:
  /// Collective. Every rank gets rank 0's values, and gradients of zero.
  gradient_reducer(communicator<Backend>& comm, std::vector<parameter> parameters,
                   reducer_options options = {})
      : comm_(comm),
        parameters_(std::move(parameters)),
        options_(std::move(options)),
        arithmetic_(comm, options_.stream),
        originals_(detail::find_originals(parameters_)),
        slots_(parameters_.size()),
        users_(parameters_.size() + 2) {
    options_.name = options_.name.empty() ? comm.unique_name("model") : options_.name;
    options_.overlap = options_.overlap.value_or(gains_by_overlap());
    check_arguments();
    detail::check_all_have(comm, options_.name, std::vector{describe_options()});
    broadcast_parameters(comm, parameters_, {.name = options_.name, .stream = options_.stream});
    allocate_gradients();
  }

  [[nodiscard]] std::size_t size() const { return parameters_.size(); }
  [[nodiscard]] const reducer_options& options() const { return options_; }
  [[nodiscard]] const fusion_buffer<Space>& buffer() const { return buffer_; }

  /// Contiguous, with the value's type and extents. Leave it alone from its last mark of a step
  /// until finish().
  [[nodiscard]] const any_view& gradient(std::size_t index) const {
    return slot_of(index).gradient;
  }

  /// This pass has written the gradient, or added to it. A shared one is sent when each of its
  /// parameters has been marked. For a frozen parameter it does nothing.
  void mark_ready(std::size_t index) {
    check_index(index);
    if (!parameters_[index].frozen) {
      mark(index, gradient(index));
    }
  }

  /// For a gradient that lies in the caller's memory in this step, laid out as gradient() is. It is
  /// reduced and clipped there, which is quicker than copying it. The memory must last until
  /// step(), discard() or zero_gradients() returns, or else outlive the reducer.
  void mark_ready(std::size_t index, const any_view& elsewhere) {
    check_index(index);
    if (!parameters_[index].frozen) {
      check_can_stand_in(index, elsewhere);
      mark(index, gradient(index).rebind(elsewhere.data(), gradient(index).extents()));
    }
  }

  /// Where finish() has left the reduced gradient: in what this rank gave to mark_ready(), if it
  /// gave anything, and otherwise in gradient().
  [[nodiscard]] const any_view& result(std::size_t index) const { return slot_of(index).present; }

  /// In this step, on this rank.
  [[nodiscard]] bool is_marked(std::size_t index) const {
    check_index(index);
    return slots_[originals_[index]].all_marks != 0;
  }

  /// Collective. Ends the step: sends what has not been sent, as zeros if it was never marked,
  /// waits and clips. With `max_norm`, returns the norm before clipping.
  std::optional<double> finish() {
    end_step(outcome::finished);
    norm_ = options_.max_norm ? std::optional(clip(*options_.max_norm)) : std::nullopt;
    is_finished_ = true;
    return norm_;
  }

  /// Collective. Ends the step without a result, and zeroes the gradients.
  void discard() {
    end_step(outcome::discarded);
    zero_gradients();
  }

  /// Whether any rank marked it in the step that finish() ended. If none did, skip its update.
  [[nodiscard]] bool was_used(std::size_t index) const {
    check_index(index);
    return users_[originals_[index]] != 0;
  }

  /// The elements that this rank updates, in row-major order: all, unless `sharded`.
  [[nodiscard]] row_range shard(std::size_t index) const {
    const std::size_t count = gradient(index).size();
    return options_.sharded ? shard_rows(count, comm_.rank(), comm_.size()) : row_range{0, count};
  }

  /// Collective. If `sharded`, gives every rank the values that the others have updated.
  void gather_values() {
    is_finished_ = false;
    for (const std::size_t index : trained_) {
      if (was_used(index)) {
        start_gathering(index);
      }
    }
    wait();
  }

  /// Between steps.
  void zero_gradients() {
    if (has_complete_gradient_ || !requests_.empty()) {
      detail::raise<usage_error>(
          {"gradients are being reduced; call finish() or discard() before zeroing them"});
    }
    is_finished_ = false;
    arithmetic_.zero({buffer_.data(), buffer_.used()});
    forget_marks();
    for (slot& each : slots_) {
      each.present = each.gradient;
    }
  }

  /// A whole step: finish() unless it has just been called, `update(index, value, gradient)` once
  /// for each distinct parameter that was used, gather_values() and zero_gradients(). If `sharded`,
  /// the views are of the flat shard.
  template <std::invocable<std::size_t, const any_view&, const any_view&> Update>
  std::optional<double> step(Update update) {
    const std::optional<double> norm = is_finished_ ? norm_ : finish();
    for (const std::size_t index : trained_) {
      if (was_used(index)) {
        update(index, own(parameters_[index].value, index), own(result(index), index));
        start_gathering(index);
      }
    }
    wait();
    zero_gradients();
    return norm;
  }

 private:
  enum class outcome : bool { finished, discarded };

  /// All but `marks` belongs to the first of the parameters that are shared.
  struct slot {
    std::size_t marks = 0;
    std::size_t all_marks = 0;
    std::size_t sharers = 0;
    bool is_sent = false;
    any_view gradient;
    any_view present;  ///< Where the gradient lies in this step.
    call_name gradient_name;
    call_name value_name;
  };

  [[nodiscard]] bool gains_by_overlap() const {
    return detail::is_device_space<Space> || comm_.local_size() != comm_.size() ||
           detail::cpu_set::allowed().count() > 1;
  }

  void check_arguments() const {
    const reduce_op op = options_.op;
    if (op != reduce_op::average && op != reduce_op::sum && op != reduce_op::adasum) {
      detail::raise<usage_error>({"gradients take average, sum or adasum, not ", to_string(op)});
    }
    if (const double limit = options_.max_norm.value_or(1); std::isnan(limit) || limit <= 0) {
      detail::raise<usage_error>({"max_norm is ", limit, "; expected more than 0"});
    }
    for (const parameter& each : parameters_) {
      if (!each.frozen) {
        check_trainable(each);
      }
    }
  }

  void check_trainable(const parameter& each) const {
    if (!detail::is_floating(each.value.element().type)) {
      detail::refuse_parameter(each,
                               {"holds ", to_string(each.value.element()), ", and is not frozen"});
    }
    if (each.value.on_device() != detail::is_device_space<Space>) {
      detail::refuse_parameter(each, {"is in ", detail::space_name(each.value.on_device()),
                                      ", but the gradients are in ",
                                      detail::space_name(detail::is_device_space<Space>)});
    }
    if (options_.sharded && !each.value.is_contiguous()) {
      detail::refuse_parameter(each, {"is not contiguous, so it cannot be sharded"});
    }
  }

  /// Those that the calls themselves would not compare.
  [[nodiscard]] std::string describe_options() const {
    return detail::concat({"max_norm ", options_.max_norm.value_or(0),
                           options_.sharded ? " and shards" : " and no shards"})
        .str();
  }

  void allocate_gradients() {
    std::size_t bytes = 0;
    for (std::size_t index = 0; index < size(); ++index) {
      if (++slots_[originals_[index]].sharers == 1 && !parameters_[index].frozen) {
        trained_.push_back(index);
        bytes += fusion_buffer<Space>::bytes_for(parameters_[index].value);
      }
    }
    buffer_ = comm_.template make_fusion_buffer<Space>(bytes, {.name = options_.name + " buffer"});
    for (const std::size_t index : trained_) {
      slot& each = slots_[index];
      each.gradient = buffer_.allocate_like(parameters_[index].value);
      each.present = each.gradient;
      each.gradient_name = options_.name + " gradient/" + parameters_[index].name;
      each.value_name = options_.name + " value/" + parameters_[index].name;
    }
  }

  void check_index(std::size_t index) const {
    if (index >= size()) {
      detail::raise<usage_error>({"there is no parameter ", index, " among ", size()});
    }
  }

  [[nodiscard]] const slot& slot_of(std::size_t index) const {
    check_index(index);
    if (parameters_[index].frozen) {
      detail::refuse_parameter(parameters_[index], {"is frozen, and has no gradient"});
    }
    return slots_[originals_[index]];
  }

  void check_can_stand_in(std::size_t index, const any_view& given) const {
    const any_view& wanted = gradient(index);
    const bool fits =
        given.element().type == wanted.element().type && given.on_device() == wanted.on_device() &&
        given.is_contiguous() &&
        (given.extents() == wanted.extents() || given.extents() == flat(wanted).extents());
    if (!fits || (given.data() == nullptr && !given.empty())) {
      detail::refuse_parameter(
          parameters_[index],
          {"needs a contiguous gradient of ", wanted.size(), " ", to_string(wanted.element()),
           " in ", detail::space_name(wanted.on_device()), ", with its own extents or flat"});
    }
  }

  /// Memory that two gradients shared would be reduced twice.
  void record_lent(std::size_t index, const any_view& given) {
    const auto* const first = static_cast<const std::byte*>(given.data());
    const std::byte* const end = first + given.size_bytes();
    const auto next = lent_.upper_bound(first);
    if (next != lent_.end() && std::less<const void*>()(result(next->second).data(), end)) {
      detail::refuse_parameter(parameters_[index],
                               {"has a gradient that overlaps that of ",
                                detail::in_quotes(parameters_[next->second].name)});
    }
    lent_.emplace(end, index);
  }

  void mark(std::size_t index, const any_view& present) {
    const std::lock_guard lock(mutex_);
    is_finished_ = false;
    const std::size_t passes = options_.passes_per_step;
    if (passes != 0 && slots_[index].marks == passes) {
      detail::refuse_parameter(parameters_[index],
                               {"got a gradient in more than ", passes,
                                " backward pass(es) of one step, which is passes_per_step"});
    }
    slot& shared = slots_[originals_[index]];
    if (shared.all_marks != 0 && shared.present.data() != present.data()) {
      detail::refuse_parameter(parameters_[index], {"has gradients in two places in one step"});
    }
    if (shared.all_marks == 0 && present.data() != shared.gradient.data() && !present.empty()) {
      record_lent(index, present);
    }
    ++slots_[index].marks;
    shared.present = present;
    if (++shared.all_marks == passes * shared.sharers) {
      has_complete_gradient_ = true;
      if (options_.overlap.value_or(false)) {
        send(originals_[index]);
      }
    }
  }

  static any_view flat(const any_view& whole) { return whole.rebind(whole.data(), whole.size()); }

  [[nodiscard]] any_view own(const any_view& whole, std::size_t index) const {
    const row_range part = shard(index);
    std::byte* const first =
        static_cast<std::byte*>(whole.data()) + part.first * whole.element().size;
    return options_.sharded ? whole.rebind(first, part.count) : whole;
  }

  void forget_marks() {
    for (slot& each : slots_) {
      each.marks = each.all_marks = 0;
      each.is_sent = false;
    }
    lent_.clear();
  }

  void send_the_rest(outcome own) {
    for (const std::size_t index : trained_) {
      users_[index] = is_marked(index) ? 1 : 0;
      // An exception that leads to discard() may have taken the caller's memory with it.
      if (!is_marked(index) || (own == outcome::discarded && !slots_[index].is_sent)) {
        slots_[index].present = gradient(index);
        arithmetic_.zero(
            {static_cast<std::byte*>(gradient(index).data()), gradient(index).size_bytes()});
      }
      if (!slots_[index].is_sent) {
        send(index);
      }
    }
  }

  void end_step(outcome own) {
    has_complete_gradient_ = false;
    try {
      send_the_rest(own);
    } catch (...) {
      forget_marks();
      throw;
    }
    forget_marks();
    float& finishers = users_[size()];
    float& discarders = users_[size() + 1];
    finishers = own == outcome::finished ? 1 : 0;
    discarders = 1 - finishers;
    requests_.push_back(
        comm_.allreduce_async(tensor_view(users_), {.name = options_.name + " users"}));
    wait();
    if (finishers != 0 && discarders != 0) {
      detail::raise<mismatch_error>(
          {"ranks disagree about ", detail::in_quotes(options_.name),
           ": some have finished a step that others have discarded; call discard() on all"});
    }
  }

  void send(std::size_t index) {
    slot& ready = slots_[index];
    const reducer_options& how = options_;
    // Only allreduce compresses, and Adasum's coefficients are those of a whole tensor.
    const bool scatters =
        how.sharded && how.compression == compression::none && how.op != reduce_op::adasum;
    requests_.push_back(
        scatters
            ? comm_.reducescatter_async(
                  flat(ready.present), own(ready.present, index),
                  {ready.gradient_name, how.op, how.prescale, how.postscale, how.stream})
            : comm_.allreduce_async(ready.present, {ready.gradient_name, how.op, how.prescale,
                                                    how.postscale, how.compression, how.stream}));
    ready.is_sent = true;
  }

  void start_gathering(std::size_t index) {
    if (options_.sharded) {
      const any_view& value = parameters_[index].value;
      requests_.push_back(comm_.allgather_async(own(value, index), flat(value),
                                                {slots_[index].value_name, options_.stream}));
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

  double clip(double max_norm) {
    std::vector<any_view> parts;
    parts.reserve(trained_.size());
    for (const std::size_t index : trained_) {
      parts.push_back(own(result(index), index));
    }
    double squared = arithmetic_.squared_norm(parts);
    if (options_.sharded) {
      comm_.allreduce(tensor_view(&squared, {}), {.name = options_.name + " norm"});
    }
    const double norm = std::sqrt(squared);
    if (norm > max_norm && std::isfinite(norm)) {
      arithmetic_.scale(parts, max_norm / norm);
    }
    return norm;
  }

  communicator<Backend>& comm_;
  std::vector<parameter> parameters_;
  reducer_options options_;
  typename detail::arithmetic_in<Space>::type arithmetic_;
  std::vector<std::size_t> originals_;
  std::vector<std::size_t> trained_;  // Originals that are not frozen.
  fusion_buffer<Space> buffer_;

  std::mutex mutex_;  // Between calls of mark_ready().
  std::vector<slot> slots_;
  std::map<const std::byte*, std::size_t> lent_;  // Whose gradient ends where, outside `buffer_`.
  bool has_complete_gradient_ = false;            // In this step; it may have been sent.
  bool is_finished_ = false;
  std::optional<double> norm_;
  std::vector<float> users_;       // How many ranks marked each, finished and discarded.
  std::vector<request> requests_;  // Last, so that they end before the memory they use.
};

}  // namespace hvcore
