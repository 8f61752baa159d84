// The local bookkeeping of a gradient_reducer: which parameters share a gradient, where each
// gradient lies, and how often it has been marked in the current step. Nothing here communicates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/any_view.hpp>
#include <hvcore/detail/training/disjoint_ranges.hpp>
#include <hvcore/options.hpp>
#include <hvcore/training/parameters.hpp>

namespace hvcore::detail {

/// Returns a contiguous tensor as one dimension.
inline any_view flattened(const any_view& whole) {
  return whole.rebind(whole.data(), whole.size());
}

/// Whether a parameter may have a float gradient in place of one of its own type.
inline bool is_narrower_than_float(const any_view& value) {
  return value.element().size < sizeof(float);
}

/// Where a gradient lies unless mark_ready() is given other memory.
enum class default_place : std::uint8_t {
  fusion_buffer,
  caller,  ///< In a view that the constructor was given.
  none,    ///< Every mark gives memory. A step without one needs the entry's `spare` memory.
};

/// The state of one gradient. Parameters that are shared have one entry between them.
struct gradient_entry {
  std::size_t sharers = 0;  ///< The number of parameters that have this gradient.
  std::size_t marks = 0;    ///< The marks of all those parameters in this step.
  bool is_sent = false;     ///< Whether its reduction has started in this step.

  /// The factor of its squares in the norm, which is less than 1 if other ranks count it too.
  double norm_weight = 1;

  default_place place = default_place::fusion_buffer;

  /// The gradient in its default place. If that is `none`, this views `spare`, which may be null.
  any_view by_default;

  /// The gradient in this step. That is `by_default`, unless a mark has given other memory.
  any_view current;

  std::shared_ptr<std::byte> spare;

  call_name gradient_name;  ///< The name of the call that reduces the gradient.
  call_name value_name;     ///< The name of the call that gathers the shards of the value.
};

/// Every function that takes the index of a parameter throws usage_error if there is no such
/// parameter. The class does no locking.
class gradient_table {
 public:
  explicit gradient_table(std::vector<parameter> parameters)
      : parameters_(std::move(parameters)),
        originals_(find_originals(parameters_)),
        entries_(parameters_.size()),
        marks_(parameters_.size()) {
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      if (++entries_[originals_[index]].sharers == 1 && !parameters_[index].frozen) {
        trained_.push_back(index);
        trained_values_.insert(contiguous_part(parameters_[index].value), index);
      }
    }
  }

  [[nodiscard]] std::span<const parameter> parameters() const { return parameters_; }

  /// Returns one index for each gradient: that of the first parameter that has it.
  [[nodiscard]] std::span<const std::size_t> trained() const { return trained_; }

  /// Returns the index of the first parameter that is shared with parameter `index`, which may be
  /// `index` itself.
  [[nodiscard]] std::size_t original_of(std::size_t index) const {
    if (index >= parameters_.size()) {
      raise<usage_error>({"there is no parameter ", index, " among ", parameters_.size()});
    }
    return originals_[index];
  }

  [[nodiscard]] bool is_frozen(std::size_t index) const {
    return parameters_[original_of(index)].frozen;
  }

  [[nodiscard]] bool is_marked(std::size_t index) const {
    return entries_[original_of(index)].marks != 0;
  }

  /// Returns the entry of a parameter's gradient. Throws usage_error if the parameter is frozen.
  [[nodiscard]] gradient_entry& entry(std::size_t index) { return entries_[entry_index(index)]; }

  [[nodiscard]] const gradient_entry& entry(std::size_t index) const {
    return entries_[entry_index(index)];
  }

  /// Returns the type and extents of a parameter's gradient as text.
  [[nodiscard]] std::string describe_gradient(std::size_t index) const {
    const any_view& gradient = entry(index).by_default;
    return concat({to_string(gradient.element()), " ", shape_text(gradient.extents())});
  }

  /// Makes the caller's `given` the default place of a parameter's gradient. Throws usage_error if
  /// it does not fit, or if it overlaps another gradient.
  void adopt(std::size_t index, const any_view& given) {
    gradient_entry& adopting = entry(index);
    const any_view& value = parameters_[index].value;
    if (adopting.place == default_place::caller) {
      if (as_external_gradient(index, given).data() != adopting.by_default.data()) {
        reject_parameter(parameters_[index], {"is shared, but has a gradient of its own"});
      }
      return;
    }
    if (is_narrower_than_float(value) && given.element() == element_of<float> &&
        given.on_device() == value.on_device()) {
      adopting.by_default = given.rebind(nullptr, value.extents());
    }
    adopting.by_default = as_external_gradient(index, given);
    adopting.place = default_place::caller;
    check_apart(index, adopting.by_default, adopted_);
    adopted_.insert(adopting.by_default, index);
  }

  /// Throws usage_error if an adopted gradient overlaps a value.
  void check_values_are_apart() const {
    for (const parameter& each : parameters_) {
      if (const auto owner = adopted_.find_overlap(contiguous_part(each.value))) {
        reject_overlap_with_value(*owner, each);
      }
    }
  }

  /// Returns `given` with the extents of the parameter's gradient. Throws usage_error unless it is
  /// laid out like that gradient.
  [[nodiscard]] any_view as_external_gradient(std::size_t index, const any_view& given) const {
    const any_view& wanted = entry(index).by_default;
    const bool has_its_extents =
        given.extents() == wanted.extents() || given.extents() == flattened(wanted).extents();
    const bool fits = has_its_extents && given.element().type == wanted.element().type &&
                      given.on_device() == wanted.on_device() && given.is_contiguous();
    if (!fits || (given.data() == nullptr && !given.empty())) {
      reject_parameter(
          parameters_[index],
          {"needs a contiguous gradient of ", wanted.size(), " ", to_string(wanted.element()),
           " in ", space_name(wanted.on_device()), ", with its own extents or flat"});
    }
    return wanted.rebind(given.data(), wanted.extents());
  }

  /// Counts a backward pass that has written a parameter's gradient to `place`. Returns whether the
  /// gradient is complete, which is when each parameter that shares it has been marked
  /// `passes_per_step` times. If that is 0, the gradient is never complete.
  bool mark(std::size_t index, const any_view& place, std::size_t passes_per_step) {
    gradient_entry& marked = entry(index);
    if (passes_per_step != 0 && marks_[index] == passes_per_step) {
      reject_parameter(parameters_[index],
                       {"got a gradient in more than ", passes_per_step,
                        " backward pass(es) of one step, which is passes_per_step"});
    }
    if (marked.marks != 0 && marked.current.data() != place.data()) {
      reject_parameter(parameters_[index], {"has gradients in two places in one step"});
    }
    if (marked.marks == 0 && place.data() != marked.by_default.data()) {
      if (const auto other = trained_values_.find_overlap(place)) {
        reject_overlap_with_value(index, parameters_[*other]);
      }
      check_apart(index, place, adopted_);
      check_apart(index, place, given_in_step_);
      given_in_step_.insert(place, index);
    }
    ++marks_[index];
    marked.current = place;
    return ++marked.marks == passes_per_step * marked.sharers;
  }

  /// Starts a new step. Each entry keeps its `current` place, where the last step's result lies.
  void forget_marks() {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      marks_[index] = 0;
      entries_[index].marks = 0;
      entries_[index].is_sent = false;
    }
    given_in_step_.clear();
  }

 private:
  [[nodiscard]] std::size_t entry_index(std::size_t index) const {
    if (is_frozen(index)) {
      reject_parameter(parameters_[index], {"is frozen, and has no gradient"});
    }
    return originals_[index];
  }

  /// Returns the part of a value that is checked for overlaps. Of a strided value that is only the
  /// first element, since a gradient may lie in its gaps.
  static any_view contiguous_part(const any_view& value) {
    return value.is_contiguous() || value.empty() ? value : value.rebind(value.data(), 1);
  }

  [[noreturn]] void reject_overlap_with_value(std::size_t index, const parameter& other) const {
    reject_parameter(parameters_[index],
                     {"has a gradient that overlaps the value of ", in_quotes(other.name)});
  }

  /// Rejects a gradient that overlaps one of `others`, since the common part would be reduced
  /// twice.
  void check_apart(std::size_t index, const any_view& given, const disjoint_ranges& others) const {
    if (const auto other = others.find_overlap(given)) {
      reject_parameter(parameters_[index], {"has a gradient that overlaps that of ",
                                            in_quotes(parameters_[*other].name)});
    }
  }

  std::vector<parameter> parameters_;
  std::vector<std::size_t> originals_;
  std::vector<std::size_t> trained_;
  std::vector<gradient_entry> entries_;  // Only the entries at the indices in trained_ are used.
  std::vector<std::size_t> marks_;       // How often each parameter has been marked in this step.

  // Frozen values are left out. Nothing uses them after the broadcast, and a distributed_optimizer
  // lets the application free them, so their memory may hold a gradient later.
  disjoint_ranges trained_values_;

  // The gradients in the caller's memory.
  disjoint_ranges adopted_;
  disjoint_ranges given_in_step_;
};

}  // namespace hvcore::detail
