// Whether views share memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include <hvcore/shape.hpp>

namespace hvcore::detail {

/// The set of all sums `i0 * step0 + i1 * step1 + ...` with each index from 0 to its own bound.
class offset_set {
 public:
  /// Adds the byte offsets of a layout. Returns that of its lowest element, which is zero or less.
  [[gnu::cold]] std::ptrdiff_t add(const layout& where, std::size_t element_size) {
    std::ptrdiff_t lowest = 0;
    for (std::size_t d = 0; d < where.extents().size(); ++d) {
      const std::ptrdiff_t step = where.stride(d) * static_cast<std::ptrdiff_t>(element_size);
      const auto bound = static_cast<std::ptrdiff_t>(where.extents()[d]) - 1;
      add(std::abs(step), bound);
      lowest += step < 0 ? step * bound : 0;
    }
    return lowest;
  }

  /// Keeps the terms in descending order of step, and equal steps as one term.
  [[gnu::cold]] void add(std::ptrdiff_t step, std::ptrdiff_t bound) {
    if (step == 0 || bound == 0) {
      return;
    }
    largest_ += step * bound;
    std::size_t at = 0;
    while (at < size_ && terms_[at].step > step) {
      ++at;
    }
    if (at == size_ || terms_[at].step != step) {
      for (std::size_t later = size_++; later > at; --later) {
        terms_[later] = terms_[later - 1];
      }
      terms_[at] = {step, 0};
    }
    terms_[at].bound += bound;
  }

  [[nodiscard]] std::ptrdiff_t largest() const { return largest_; }

  /// Exact for any layout that slicing and transposing can make. The general problem is hard, so
  /// after much searching the answer is yes.
  [[nodiscard, gnu::cold]] bool may_contain(std::ptrdiff_t offset) const {
    int budget = 1 << 20;
    return offset >= 0 && offset <= largest_ && search(0, offset, largest_, budget);
  }

 private:
  struct term {
    std::ptrdiff_t step;
    std::ptrdiff_t bound;
  };

  // NOLINTNEXTLINE(misc-no-recursion): one level for each term.
  [[gnu::cold]] bool search(std::size_t at, std::ptrdiff_t offset, std::ptrdiff_t reach,
                            int& budget) const {
    if (at == size_ || --budget <= 0) {
      return offset == 0 || budget <= 0;
    }
    const auto [step, bound] = terms_[at];
    const std::ptrdiff_t rest = reach - step * bound;
    std::ptrdiff_t index = offset / step < bound ? offset / step : bound;
    for (; index >= 0 && offset - index * step <= rest; --index) {
      if (search(at + 1, offset - index * step, rest, budget)) {
        return true;
      }
    }
    return false;
  }

  std::array<term, 2 * max_extents + 1> terms_{};
  std::size_t size_ = 0;
  std::ptrdiff_t largest_ = 0;
};

/// Whether two views share a byte. Interleaved ones, such as two columns of a matrix, do not.
inline bool overlap(const std::byte* a, const layout& a_layout, const std::byte* b,
                    const layout& b_layout, std::size_t element_size) {
  if (a_layout.count() == 0 || b_layout.count() == 0) {
    return false;
  }
  const auto distance = static_cast<std::ptrdiff_t>(reinterpret_cast<std::uintptr_t>(b) -
                                                    reinterpret_cast<std::uintptr_t>(a));
  if (a_layout.is_contiguous() && b_layout.is_contiguous()) {
    const std::size_t lower_count = distance >= 0 ? a_layout.count() : b_layout.count();
    return static_cast<std::size_t>(std::abs(distance)) < lower_count * element_size;
  }
  // Count bytes up from the lowest of a and down from the highest of b: they meet if the two
  // counts can add up to the distance between those ends.
  const auto within_element = static_cast<std::ptrdiff_t>(element_size) - 1;
  offset_set both;
  const std::ptrdiff_t b_lowest = both.add(b_layout, element_size);
  const std::ptrdiff_t b_highest = distance + b_lowest + both.largest() + within_element;
  const std::ptrdiff_t a_lowest = both.add(a_layout, element_size);
  both.add(1, 2 * within_element);
  return both.may_contain(b_highest - a_lowest);
}

/// Whether a view may reach one element by two indices: no, if each stride steps over all that
/// the smaller ones span.
[[gnu::cold]] inline bool may_repeat_elements(const layout& where) {
  if (where.is_contiguous()) {
    return false;
  }
  const shape& extents = where.extents();
  for (std::size_t d = 0; d < extents.size(); ++d) {
    std::ptrdiff_t spanned = 0;
    for (std::size_t inner = 0; inner < extents.size(); ++inner) {
      if (inner != d && std::abs(where.stride(inner)) <= std::abs(where.stride(d))) {
        spanned += std::abs(where.stride(inner)) * static_cast<std::ptrdiff_t>(extents[inner] - 1);
      }
    }
    if (extents[d] > 1 && std::abs(where.stride(d)) <= spanned) {
      return true;
    }
  }
  return false;
}

/// Whether two layouts put every element in the same place.
inline bool same_strides(const layout& a, const layout& b) {
  if (a.is_contiguous() || b.is_contiguous()) {
    return a.is_contiguous() && b.is_contiguous();
  }
  if (a.extents() != b.extents()) {
    return false;
  }
  for (std::size_t d = 0; d < a.extents().size(); ++d) {
    if (a.extents()[d] > 1 && a.stride(d) != b.stride(d)) {
      return false;
    }
  }
  return true;
}

}  // namespace hvcore::detail
