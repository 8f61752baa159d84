// Software prefetching, and the order in which the CPU kernels traverse long arrays.
#pragma once

#include <cstddef>

#include <hvcore/detail/kernels/cpu/processor.hpp>
#include <hvcore/detail/support/buffer.hpp>

namespace hvcore::detail {

/// How many bytes ahead of its position a kernel prefetches.
inline constexpr std::size_t prefetch_distance = 1024;

/// Prefetches the cache lines of a range that is about to be read, so that their misses overlap.
inline void prefetch_for_read(const void* first, std::size_t size) {
  for (std::size_t offset = 0; offset < size; offset += cache_line) {
    __builtin_prefetch(static_cast<const std::byte*>(first) + offset);
  }
}

#if defined(__NVCC__)
#pragma nv_diagnostic push
#pragma nv_diag_suppress unrecognized_gcc_pragma
#endif

/// Cuts an array into a few stripes of equal length, visits their blocks in round-robin order, and
/// prefetches within each stripe.
///
/// The kernels are limited by memory latency, so their speed depends on the number of cache misses
/// in flight. A hardware prefetcher runs only a short way ahead of each stream and stops at every
/// page boundary, but it tracks many streams at once. AMD processors are the exception: they are up
/// to a third faster with one stream and no software prefetching.
template <std::size_t BlockBytes>
class stripe_walk {
 public:
  /// Prepares to walk `size` bytes of each of `arrays` arrays, which are read together. With
  /// `is_plain`, there is one stripe and no prefetching.
  stripe_walk(std::size_t size, std::size_t arrays, bool is_plain = is_amd_processor()) {
    const bool is_long = !is_plain && size >= (32 << 10) && arrays <= 4;
    const bool is_very_long = is_long && size >= (1 << 20) && arrays <= 2;
    const int halvings = (is_long ? 1 : 0) + (is_very_long ? 1 : 0);
    stripe_ = (size / BlockBytes >> halvings) * BlockBytes;
    end_ = stripe_ << halvings;
    // Prefetching stops at the end of a stripe: another core may be using the lines after an array.
    prefetch_end_ = is_plain || stripe_ < prefetch_distance ? 0 : stripe_ - prefetch_distance;
  }

  [[nodiscard]] bool is_over() const { return depth_ == stripe_; }
  [[nodiscard]] std::size_t offset() const { return offset_; }

  /// Returns the offset at which the walk ends. The caller handles the bytes beyond it, which are
  /// fewer than one block for each stripe.
  [[nodiscard]] std::size_t end() const { return end_; }

  void advance() {
    offset_ += stripe_;
    if (offset_ >= end_) {
      depth_ += BlockBytes;
      offset_ = depth_;
    }
  }

  [[gnu::always_inline]] void prefetch(const std::byte* array) const {
    if (depth_ >= prefetch_end_) {
      return;
    }
    const std::byte* const ahead = array + offset_ + prefetch_distance;
#pragma GCC unroll 4
    for (std::size_t line = 0; line < BlockBytes; line += cache_line) {
      __builtin_prefetch(ahead + line);
    }
  }

 private:
  std::size_t stripe_;  // The length of a stripe in bytes.
  std::size_t end_;
  std::size_t prefetch_end_;  // The depth at which prefetching stops.
  std::size_t depth_ = 0;     // The offset of the current block within its stripe.
  std::size_t offset_ = 0;
};

#if defined(__NVCC__)
#pragma nv_diagnostic pop
#endif

}  // namespace hvcore::detail
