// The two 16-bit floating-point formats, as storage types. Conversions round to nearest, ties to
// even, and give the same bits as the processor's own instructions.
#pragma once

#include <bit>
#include <cstdint>

namespace hvcore {
namespace detail {

constexpr std::uint32_t shift_right_to_even(std::uint32_t value, std::uint32_t shift) {
  const std::uint32_t just_under_half = (1U << (shift - 1)) - 1;
  return (value + just_under_half + ((value >> shift) & 1)) >> shift;
}

inline constexpr std::uint32_t float_magnitude_mask = 0x7fff'ffff;
inline constexpr std::uint32_t float_infinity = 0x7f80'0000;

/// IEEE 754 binary16: 5 bits of exponent, 10 of fraction.
struct binary16_format {
  static constexpr std::uint32_t exponent_bias_gap = (127U - 15U) << 23;

  static constexpr std::uint32_t narrow_magnitude(std::uint32_t magnitude) {
    if (magnitude > float_infinity) {
      return 0x7e00 | ((magnitude >> 13) & 0x3ff);
    }
    if (magnitude >= std::bit_cast<std::uint32_t>(65520.0F)) {
      return 0x7c00;
    }
    if (magnitude >= std::bit_cast<std::uint32_t>(0x1p-14F)) {
      return shift_right_to_even(magnitude - exponent_bias_gap, 13);
    }
    if (magnitude <= std::bit_cast<std::uint32_t>(0x1p-25F)) {
      return 0;
    }
    const std::uint32_t significand = (magnitude & 0x7f'ffff) | 0x80'0000;
    return shift_right_to_even(significand, 126 - (magnitude >> 23));
  }

  static constexpr std::uint32_t widen_magnitude(std::uint32_t magnitude) {
    if (magnitude >= 0x7c00) {
      const std::uint32_t quiet = magnitude > 0x7c00 ? 0x40'0000 : 0;
      return float_infinity | quiet | (magnitude << 13);
    }
    if (magnitude >= 0x400) {
      return (magnitude << 13) + exponent_bias_gap;
    }
    return std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
};

/// The upper half of a float: 8 bits of exponent, 7 of fraction.
struct brain16_format {
  static constexpr std::uint32_t narrow_magnitude(std::uint32_t magnitude) {
    if (magnitude > float_infinity) {
      return (magnitude >> 16) | 0x40;
    }
    return shift_right_to_even(magnitude, 16);
  }

  static constexpr std::uint32_t widen_magnitude(std::uint32_t magnitude) {
    return magnitude << 16;
  }
};

template <class Half, class Format>
class basic_half {
  friend Half;

  basic_half() = default;

  constexpr explicit basic_half(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = Format::narrow_magnitude(wide & float_magnitude_mask);
    bits_ = static_cast<std::uint16_t>(((wide >> 16) & sign_bit) | magnitude);
  }

 public:
  constexpr explicit operator float() const {
    const std::uint32_t magnitude = Format::widen_magnitude(bits_ & ~sign_bit);
    return std::bit_cast<float>(((bits_ & sign_bit) << 16) | magnitude);
  }

  static constexpr Half from_bits(std::uint16_t bits) { return std::bit_cast<Half>(bits); }

  [[nodiscard]] constexpr std::uint16_t bits() const { return bits_; }

  friend constexpr bool operator==(basic_half a, basic_half b) {
    return static_cast<float>(a) == static_cast<float>(b);
  }

 private:
  static constexpr std::uint32_t sign_bit = 0x8000;

  std::uint16_t bits_;
};

}  // namespace detail

struct float16 : detail::basic_half<float16, detail::binary16_format> {
  float16() = default;
  constexpr explicit float16(float value) : basic_half(value) {}
};

struct bfloat16 : detail::basic_half<bfloat16, detail::brain16_format> {
  bfloat16() = default;
  constexpr explicit bfloat16(float value) : basic_half(value) {}
};

}  // namespace hvcore
