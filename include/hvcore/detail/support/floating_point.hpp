// Tests for NaN and infinity that work under any compiler options. With -ffast-math the compiler
// assumes that neither exists, and turns std::isnan() and std::isfinite() into constants.
#pragma once

#include <bit>
#include <cstdint>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// Whether the compiler's options let it change the results of floating-point arithmetic. The
/// kernels then take slower ways, which it cannot change.
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
inline constexpr bool has_fast_math = true;
#else
inline constexpr bool has_fast_math = false;
#endif

inline constexpr std::uint64_t double_infinity = 0x7ff0'0000'0000'0000;

/// Returns the bits of `value` without its sign.
inline std::uint64_t magnitude_bits(double value) {
  auto bits = std::bit_cast<std::uint64_t>(value);
  asm("" : "+r"(bits));  // Clang would otherwise recognise the tests below, and remove them too.
  return bits << 1 >> 1;
}

inline bool is_finite(double value) {
  return magnitude_bits(value) < double_infinity;
}

inline bool is_nan(double value) {
  return magnitude_bits(value) > double_infinity;
}

}  // namespace hvcore::detail
