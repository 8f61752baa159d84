// Copies between a strided tensor and contiguous memory, on the CPU.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include <hvcore/shape.hpp>

namespace hvcore::detail {

/// Copies `count` elements that lie `to_step` and `from_step` bytes apart. At least one of the two
/// steps must equal `element_size`.
inline void copy_run(std::byte* to, std::ptrdiff_t to_step, const std::byte* from,
                     std::ptrdiff_t from_step, std::size_t count, std::size_t element_size) {
  const auto copy_each = [&](std::size_t size) __attribute__((always_inline)) {
    for (std::ptrdiff_t i = 0; i < static_cast<std::ptrdiff_t>(count); ++i) {
      std::memcpy(to + i * to_step, from + i * from_step, size);
    }
  };
  if (to_step == from_step) {
    std::memcpy(to, from, count * element_size);  // One side is contiguous, so both are.
    return;
  }
  // With a constant size, the compiler turns each memcpy into one load and one store.
  switch (element_size) {
    case 2:
      return copy_each(2);
    case 4:
      return copy_each(4);
    case 8:
      return copy_each(8);
    default:
      return copy_each(element_size);
  }
}

/// Walks a strided tensor in row-major order, one run along the last extent at a time.
class run_cursor {
 public:
  /// Starts at the element whose row-major index is `first`. The layout must have at least one
  /// extent and one element, and must outlive the cursor.
  run_cursor(const layout& where, std::size_t element_size, std::size_t first)
      : where_(where),
        element_size_(static_cast<std::ptrdiff_t>(element_size)),
        last_(where.extents().size() - 1) {
    for (std::size_t d = last_ + 1; d-- > 0; first /= where.extents()[d]) {
      index_[d] = first % where.extents()[d];
    }
  }

  [[nodiscard]] std::size_t run_length() const { return where_.extents()[last_] - index_[last_]; }
  [[nodiscard]] std::ptrdiff_t step() const { return where_.stride(last_) * element_size_; }

  /// Returns the distance in bytes from the first element of the tensor to that of the current run.
  [[nodiscard]] std::ptrdiff_t offset() const {
    std::ptrdiff_t elements = 0;
    for (std::size_t d = 0; d <= last_; ++d) {
      elements += static_cast<std::ptrdiff_t>(index_[d]) * where_.stride(d);
    }
    return elements * element_size_;
  }

  void next_run() {
    index_[last_] = 0;
    for (std::size_t d = last_; d-- > 0;) {
      if (++index_[d] != where_.extents()[d]) {
        break;
      }
      index_[d] = 0;
    }
  }

 private:
  const layout& where_;
  std::ptrdiff_t element_size_;
  std::size_t last_;
  std::array<std::size_t, max_extents> index_{};
};

/// `gather` copies from a tensor to contiguous memory, and `scatter` copies back.
enum class copy_direction : bool { gather, scatter };

/// Copies `count` elements of a strided tensor, starting at the row-major index `first`, to or from
/// `contiguous`.
[[gnu::noinline]] inline void copy_strided(copy_direction direction, std::byte* strided,
                                           const layout& where, std::size_t element_size,
                                           std::size_t first, std::size_t count,
                                           std::byte* contiguous) {
  const auto dense_step = static_cast<std::ptrdiff_t>(element_size);
  for (run_cursor cursor(where, element_size, first); count != 0; cursor.next_run()) {
    const std::size_t length = std::min(count, cursor.run_length());
    std::byte* const run = strided + cursor.offset();
    if (direction == copy_direction::gather) {
      copy_run(contiguous, dense_step, run, cursor.step(), length, element_size);
    } else {
      copy_run(run, cursor.step(), contiguous, dense_step, length, element_size);
    }
    contiguous += length * element_size;
    count -= length;
  }
}

}  // namespace hvcore::detail
