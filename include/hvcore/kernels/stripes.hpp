// The order in which kernels go through long arrays.
#pragma once

#include <cstddef>

#include <hvcore/support/buffer.hpp>

namespace hvcore::detail {

/// Visits the blocks of an array by turns from a few equal stripes, and fetches ahead in each.
///
/// Kernels wait for cache lines, so their speed is the number of lines under way. A processor
/// follows each stream only a short way ahead and loses it at every page, but it follows many.
template <std::size_t BlockBytes>
class stripe_walk {
 public:
  /// `arrays` of `size` bytes are read side by side.
  stripe_walk(std::size_t size, std::size_t arrays) {
    const int halvings = arrays > 4 || size < (32 << 10)  ? 0
                         : arrays > 2 || size < (1 << 20) ? 1
                                                          : 2;
    stripe_ = (size / BlockBytes >> halvings) * BlockBytes;
    end_ = stripe_ << halvings;
  }

  [[nodiscard]] bool is_over() const { return depth_ == stripe_; }
  [[nodiscard]] std::size_t offset() const { return offset_; }

  /// Where the walk ends. Less than a block for each stripe lies beyond.
  [[nodiscard]] std::size_t end() const { return end_; }

  void advance() {
    offset_ += stripe_;
    if (offset_ >= end_) {
      depth_ += BlockBytes;
      offset_ = depth_;
    }
  }

  /// Never past the stripe: the lines that follow an array may be in use on another core.
  [[gnu::always_inline]] void fetch_ahead(const std::byte* array) const {
    if (depth_ + lead < stripe_) {
#pragma GCC unroll 4
      for (std::size_t line = 0; line < BlockBytes; line += cache_line) {
        __builtin_prefetch(array + offset_ + lead + line);
      }
    }
  }

 private:
  static constexpr std::size_t lead = 1024;

  std::size_t stripe_;
  std::size_t end_;
  std::size_t depth_ = 0;  // Into each stripe.
  std::size_t offset_ = 0;
};

}  // namespace hvcore::detail
