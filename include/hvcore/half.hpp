// The two 16-bit floating-point formats, as storage types. Conversions round to nearest, ties to
// even, and give the same bits as the processor's own instructions.
#pragma once

#include <bit>
#include <cstdint>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore {
namespace detail {

/// Divides by 2 to the power `shift`, and rounds to nearest, ties to even.
constexpr std::uint32_t shift_right_to_even(std::uint32_t value, std::uint32_t shift) {
  const std::uint32_t just_under_half = (1U << (shift - 1)) - 1;
  return (value + just_under_half + ((value >> shift) & 1)) >> shift;
}

inline constexpr std::uint32_t float_magnitude_mask = 0x7fff'ffff;
inline constexpr std::uint32_t float_infinity = 0x7f80'0000;

/// IEEE 754 binary16, which has 5 bits of exponent and 10 of fraction. A format converts
/// magnitudes, which are the bits of a number without its sign.
struct binary16_format {
  static constexpr std::uint32_t exponent_bias_gap = (127U - 15U) << 23;

  static constexpr std::uint32_t narrow_magnitude(std::uint32_t magnitude) {
    if (magnitude > float_infinity) {
      return 0x7e00 | ((magnitude >> 13) & 0x3ff);  // A NaN stays one, and becomes quiet.
    }
    if (magnitude >= std::bit_cast<std::uint32_t>(65520.0F)) {
      return 0x7c00;  // The value overflows to infinity.
    }
    if (magnitude >= std::bit_cast<std::uint32_t>(0x1p-14F)) {
      return shift_right_to_even(magnitude - exponent_bias_gap, 13);
    }
    if (magnitude <= std::bit_cast<std::uint32_t>(0x1p-25F)) {
      return 0;
    }
    // The result is subnormal.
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

/// The upper 16 bits of a float, which are 8 bits of exponent and 7 of fraction after the sign.
struct bfloat16_format {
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

/// The members that float16 and bfloat16 share. `Half` is the derived class.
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
  /// Converts to float, which is exact.
  constexpr explicit operator float() const {
    const std::uint32_t magnitude = Format::widen_magnitude(bits_ & ~sign_bit);
    return std::bit_cast<float>(((bits_ & sign_bit) << 16) | magnitude);
  }

  /// Returns the value that has the bit pattern `bits`.
  static constexpr Half from_bits(std::uint16_t bits) { return std::bit_cast<Half>(bits); }

  /// Returns the bit pattern.
  [[nodiscard]] constexpr std::uint16_t bits() const { return bits_; }

  /// Compares as float does: the two zeros are equal, and a NaN equals nothing.
  friend constexpr bool operator==(basic_half a, basic_half b) {
    return static_cast<float>(a) == static_cast<float>(b);
  }

 private:
  static constexpr std::uint32_t sign_bit = 0x8000;

  std::uint16_t bits_;
};

}  // namespace detail

/// An IEEE 754 half-precision number. It has no arithmetic, and converts to and from float only
/// explicitly. Magnitudes of 65520 or more become infinite. Like a float, it is uninitialised
/// unless it is given a value.
struct float16 : detail::basic_half<float16, detail::binary16_format> {
  float16() = default;
  constexpr explicit float16(float value) : basic_half(value) {}
};

/// A bfloat16 number, which has the range of float and 8 significant bits. It has no arithmetic,
/// and converts to and from float only explicitly. Like a float, it is uninitialised unless it is
/// given a value.
struct bfloat16 : detail::basic_half<bfloat16, detail::bfloat16_format> {
  bfloat16() = default;
  constexpr explicit bfloat16(float value) : basic_half(value) {}
};

}  // namespace hvcore
