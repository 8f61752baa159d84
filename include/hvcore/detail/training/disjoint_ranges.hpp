// Finds overlaps among the values and gradients that lie in the caller's memory.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include <hvcore/any_view.hpp>

namespace hvcore::detail {

/// The address ranges of contiguous tensors that do not overlap, each with the index of its
/// parameter. Filling it again after clear() allocates nothing.
class disjoint_ranges {
 public:
  /// Returns the index of a range that overlaps `tensor`, if there is one.
  [[nodiscard]] std::optional<std::size_t> find_overlap(const any_view& tensor) const {
    const auto next = by_end_.upper_bound(begin_of(tensor));
    if (tensor.empty() || next == by_end_.end() ||
        !std::less<>()(next->second.begin, end_of(tensor))) {
      return std::nullopt;
    }
    return next->second.index;
  }

  /// Adds a tensor that overlaps none of the ranges.
  void insert(const any_view& tensor, std::size_t index) {
    if (tensor.empty()) {
      return;
    }
    const range added{begin_of(tensor), index};
    if (unused_.empty()) {
      by_end_.emplace(end_of(tensor), added);
    } else {
      unused_.back().key() = end_of(tensor);
      unused_.back().mapped() = added;
      by_end_.insert(std::move(unused_.back()));
      unused_.pop_back();
    }
  }

  void clear() {
    while (!by_end_.empty()) {
      unused_.push_back(by_end_.extract(by_end_.begin()));
    }
  }

 private:
  struct range {
    const std::byte* begin;
    std::size_t index;
  };

  using range_map = std::map<const std::byte*, range>;

  static const std::byte* begin_of(const any_view& tensor) {
    return static_cast<const std::byte*>(tensor.data());
  }

  static const std::byte* end_of(const any_view& tensor) {
    return begin_of(tensor) + tensor.size_bytes();
  }

  range_map by_end_;
  std::vector<range_map::node_type> unused_;
};

}  // namespace hvcore::detail
