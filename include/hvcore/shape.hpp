// A tensor's extents and strides, and the layout in memory that they describe.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include <hvcore/error.hpp>
#include <hvcore/limits.hpp>

namespace hvcore {
namespace detail {

/// Only range_element_t uses this, because GCC 11 cannot deduce template arguments inside an alias.
template <class Range>
auto as_span(Range& range) -> decltype(std::span{range});

/// The element type of a contiguous range. It is found through std::span, because <ranges> is slow
/// to compile.
template <class Range>
using range_element_t = typename decltype(as_span(std::declval<Range&>()))::element_type;

/// A list of one integer for each dimension of a tensor. It never allocates. The constructors and
/// push_back() throw usage_error for more than max_extents values, or for a negative extent.
template <class Integer>
class dimension_list {
 public:
  constexpr dimension_list() { zero(std::make_index_sequence<max_extents>()); }

  template <std::integral... Values>
    requires(sizeof...(Values) > 0)
  constexpr dimension_list(Values... values)  // NOLINT(*-explicit-*): `{32, 32}` is the syntax.
      : dimension_list() {
    (push_back(values), ...);
  }

  template <class Range>
    requires std::integral<range_element_t<const Range>>
  constexpr dimension_list(const Range& values) : dimension_list() {  // NOLINT(*-explicit-*)
    for (const auto value : values) {
      push_back(value);
    }
  }

  /// Returns the number of dimensions.
  [[nodiscard]] constexpr std::size_t size() const { return size_; }
  [[nodiscard]] constexpr bool empty() const { return size_ == 0; }
  [[nodiscard]] constexpr const Integer* begin() const { return values_.data(); }
  [[nodiscard]] constexpr const Integer* end() const { return values_.data() + size_; }
  constexpr Integer operator[](std::size_t dimension) const { return values_[dimension]; }
  constexpr Integer& operator[](std::size_t dimension) { return values_[dimension]; }

  /// Appends a dimension, which becomes the innermost.
  template <std::integral Value>
  constexpr void push_back(Value value) {
    if (size_ == max_extents) {
      raise<usage_error>({"a tensor has more than ", max_extents, " extents, which is the limit"});
    }
    if constexpr (std::is_unsigned_v<Integer> && std::is_signed_v<Value>) {
      if (value < 0) {
        raise<usage_error>({"extent ", size_, " of a tensor is negative: ", value});
      }
    }
    values_[size_++] = static_cast<Integer>(value);
  }

  friend constexpr bool operator==(const dimension_list&, const dimension_list&) = default;

  /// Has the effect of `to = from`, but does not touch the cache lines of unused dimensions.
  friend constexpr void overwrite(dimension_list& to, const dimension_list& from) {
    for (std::size_t d = 0; d < from.size_ || d < to.size_; ++d) {
      to.values_[d] = from.values_[d];
    }
    to.size_ = from.size_;
  }

 private:
  /// Clears the values one by one. GCC would clear the whole array with `rep stos`, which has a
  /// high start-up cost.
  template <std::size_t... Dimensions>
  constexpr void zero(std::index_sequence<Dimensions...> /*all*/) {
    ((values_[Dimensions] = 0), ...);
  }

  std::size_t size_ = 0;
  std::array<Integer, max_extents> values_;  // Unused entries are zero, for operator==.
};

}  // namespace detail

/// A tensor's extents, outermost first. Write one as `{512, 784}`, or pass any contiguous range of
/// integers. A scalar has no extents. Making a shape throws usage_error if an extent is negative,
/// or if there are more than max_extents.
using shape = detail::dimension_list<std::size_t>;

/// A tensor's strides: for each dimension, the distance from one element to the next, counted in
/// elements. It is written like a shape, but its values may be negative.
using stride_list = detail::dimension_list<std::ptrdiff_t>;

/// A range of rows, which are the indices of a tensor's first extent.
struct row_range {
  std::size_t first = 0;
  std::size_t count = 0;
};

/// Returns the rows that `rank` gets when reducescatter divides `rows` among `size` ranks. The
/// lowest `rows % size` ranks get one row more than the others. It requires `0 <= rank < size`.
constexpr row_range shard_rows(std::size_t rows, int rank, int size) {
  const auto index = static_cast<std::size_t>(rank);
  const std::size_t each = rows / static_cast<std::size_t>(size);
  const std::size_t longer = rows % static_cast<std::size_t>(size);
  if (index < longer) {
    return {index * (each + 1), each + 1};
  }
  return {index * each + longer, each};
}

namespace detail {

/// Formats a shape as "[2, 3]", or with `any_rows` as "[*, 3]".
[[gnu::cold]] inline std::string shape_text(const shape& extents, bool any_rows = false) {
  std::string out = "[";
  for (std::size_t d = 0; d < extents.size(); ++d) {
    if (d == 0 && any_rows) {
      append(out, {"*"});
    } else {
      append(out, {d == 0 ? "" : ", ", extents[d]});
    }
  }
  append(out, {"]"});
  return out;
}

/// Returns the number of elements. Throws usage_error if their size in bytes overflows ptrdiff_t.
inline std::size_t element_count(const shape& extents, std::size_t element_size) {
  std::size_t count = 1;
  auto bytes = static_cast<std::ptrdiff_t>(element_size);
  for (const std::size_t extent : extents) {
    count *= extent;
    // The other extents are checked even if one is zero. A rank with no rows still receives rows of
    // this shape from the other ranks.
    if (extent != 0 && __builtin_mul_overflow(bytes, extent, &bytes)) {
      raise<usage_error>({"a tensor of shape ", shape_text(extents), " is larger than any memory"});
    }
  }
  return count;
}

/// Returns the number of elements in one row, which is the product of all extents but the first.
inline std::size_t row_length(const shape& extents) {
  std::size_t count = 1;
  for (std::size_t d = 1; d < extents.size(); ++d) {
    count *= extents[d];
  }
  return count;
}

/// Returns `extents` with the first extent, which must exist, replaced by `rows`.
inline shape with_rows(shape extents, std::size_t rows) {
  extents[0] = rows;
  return extents;
}

/// The positions of a tensor's elements in memory, relative to its first element.
class layout {
 public:
  layout() = default;

  /// Makes a contiguous, row-major layout.
  layout(const shape& extents, std::size_t element_size)
      : count_(element_count(extents, element_size)), extents_(extents) {}

  /// Makes a contiguous layout of one dimension, without the cost of copying a shape.
  layout(std::size_t count, std::size_t element_size) : count_(count), extents_(count) {
    element_count(extents_, element_size);
  }

  /// Makes a strided layout. It counts as contiguous if the strides put every element where a
  /// row-major layout would.
  layout(const shape& extents, const stride_list& strides, std::size_t element_size)
      : layout(extents, element_size) {
    if (strides.size() != extents.size()) {
      raise<usage_error>({"a tensor of shape ", shape_text(extents), " needs ", extents.size(),
                          " strides, not ", strides.size()});
    }
    for (std::size_t d = 0; d < extents.size() && count_ != 0; ++d) {
      if (extents[d] > 1 && strides[d] != contiguous_stride(d)) {
        strides_ = strides;
        is_contiguous_ = false;
      }
    }
  }

  [[nodiscard]] std::size_t count() const { return count_; }
  [[nodiscard]] const shape& extents() const { return extents_; }
  [[nodiscard]] bool is_contiguous() const { return is_contiguous_; }

  [[nodiscard]] std::ptrdiff_t stride(std::size_t dimension) const {
    return is_contiguous() ? contiguous_stride(dimension) : strides_[dimension];
  }

 private:
  [[nodiscard, gnu::noinline]] std::ptrdiff_t contiguous_stride(std::size_t dimension) const {
    std::size_t stride = 1;
    for (std::size_t d = dimension + 1; d < extents_.size(); ++d) {
      stride *= extents_[d];
    }
    return static_cast<std::ptrdiff_t>(stride);
  }

  // The members that every call reads come first, so that they share a cache line.
  std::size_t count_ = 0;
  bool is_contiguous_ = true;
  shape extents_{0};
  stride_list strides_;  // Empty if the layout is contiguous.
};

}  // namespace detail
}  // namespace hvcore
