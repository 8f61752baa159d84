// Decides whether views, which may be strided, share memory. Calls check their arguments with it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include <hvcore/detail/support/bytes.hpp>
#include <hvcore/shape.hpp>

namespace hvcore::detail {

/// The set of all sums `i0 * step0 + i1 * step1 + ...`, where each index runs from 0 to its own
/// bound, inclusive.
class offset_set {
 public:
  /// Adds a term for each dimension of a layout, in bytes. Returns the offset of the layout's
  /// lowest element from its first, which is zero or negative.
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

  /// Adds one term. Terms are kept in descending order of step, and those with equal steps are
  /// merged.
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

  /// Whether `offset` may be in the set. The answer is exact for any layout that slicing and
  /// transposing can make. The general problem is NP-hard, so the search is bounded, and answers
  /// true if it gives up.
  [[nodiscard, gnu::cold]] bool may_contain(std::ptrdiff_t offset) const {
    int budget = 1 << 20;
    return offset >= 0 && offset <= largest_ && search(0, offset, largest_, budget);
  }

 private:
  struct term {
    std::ptrdiff_t step;
    std::ptrdiff_t bound;
  };

  /// Looks for `offset` among the sums of the terms from `at` on, the largest of which is `reach`.
  // NOLINTNEXTLINE(misc-no-recursion): the depth is at most the number of terms.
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

inline bool overlap(const_bytes a, const_bytes b) {
  const auto a_start = reinterpret_cast<std::uintptr_t>(a.data());
  const auto b_start = reinterpret_cast<std::uintptr_t>(b.data());
  return !a.empty() && !b.empty() && (b_start - a_start < a.size() || a_start - b_start < b.size());
}

/// Whether two views share a byte. Interleaved views, such as two columns of a matrix, do not.
inline bool overlap(const std::byte* a, const layout& a_layout, const std::byte* b,
                    const layout& b_layout, std::size_t element_size) {
  if (a_layout.count() == 0 || b_layout.count() == 0) {
    return false;
  }
  if (a_layout.is_contiguous() && b_layout.is_contiguous()) {
    return overlap({a, a_layout.count() * element_size}, {b, b_layout.count() * element_size});
  }
  const auto distance = static_cast<std::ptrdiff_t>(reinterpret_cast<std::uintptr_t>(b) -
                                                    reinterpret_cast<std::uintptr_t>(a));
  // Measure each byte of `a` upward from its lowest byte, and each byte of `b` downward from its
  // highest. Two bytes coincide exactly if their offsets add up to the distance between those ends.
  const auto within_element = static_cast<std::ptrdiff_t>(element_size) - 1;
  offset_set both;
  const std::ptrdiff_t b_lowest = both.add(b_layout, element_size);
  const std::ptrdiff_t b_highest = distance + b_lowest + both.largest() + within_element;
  const std::ptrdiff_t a_lowest = both.add(a_layout, element_size);
  both.add(1, 2 * within_element);
  return both.may_contain(b_highest - a_lowest);
}

/// Whether two indices of a view may refer to the same element. They cannot if each stride is
/// larger than the distance that all the smaller strides span together.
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
