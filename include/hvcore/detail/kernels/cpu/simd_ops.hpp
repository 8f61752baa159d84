// The operations of a reduction, each of which combines two SIMD vectors lane by lane.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <hvcore/detail/kernels/cpu/simd.hpp>
#include <hvcore/detail/support/floating_point.hpp>
#include <hvcore/half.hpp>
#include <hvcore/reduction.hpp>

namespace hvcore::detail {

/// Adds or multiplies. Integers must be unsigned, because signed overflow is undefined.
template <bool Multiplies>
struct arithmetic_op {
  template <class Value, std::size_t Lanes>
  [[gnu::always_inline]] static void apply(simd<Value, Lanes>& a, const simd<Value, Lanes>& b) {
    static_assert(!std::signed_integral<Value>);
    a = Multiplies ? a * b : a + b;
  }
};

template <reduce_op Op>
struct bitwise_op {
  template <class Value, std::size_t Lanes>
  [[gnu::always_inline]] static void apply(simd<Value, Lanes>& a, const simd<Value, Lanes>& b) {
    if constexpr (Op == reduce_op::bit_and) {
      a &= b;
    } else if constexpr (Op == reduce_op::bit_or) {
      a |= b;
    } else {
      a ^= b;
    }
  }
};

/// Takes the minimum or the maximum. The result is NaN if either operand is.
template <bool Largest>
struct selection_op {
  template <class Value, std::size_t Lanes>
  [[gnu::always_inline]] static void apply(simd<Value, Lanes>& a, const simd<Value, Lanes>& b) {
    if constexpr (std::floating_point<Value> && has_fast_math) {
      select_by_bits<Value, Lanes>(a, b);
    } else {
      if constexpr (Largest) {
        a = b > a ? b : a;
      } else {
        a = b < a ? b : a;
      }
      if constexpr (std::floating_point<Value>) {
        // Without the barrier, GCC 12 merges the two selections and uses scalar code for AVX-512.
        optimisation_barrier(a);
        a = b != b ? b : a;  // NOLINT(misc-redundant-expression)
      }
    }
  }

 private:
  /// Gives the same result with integer comparisons, for a compiler that ignores NaN and the sign
  /// of zero.
  template <class Value, std::size_t Lanes>
  [[gnu::always_inline]] static void select_by_bits(simd<Value, Lanes>& a,
                                                    const simd<Value, Lanes>& b) {
    using integer = std::conditional_t<sizeof(Value) == 4, std::int32_t, std::int64_t>;
    using integers = simd<integer, Lanes>;
    constexpr auto infinity =
        static_cast<integer>(sizeof(Value) == 4 ? float_infinity : double_infinity);
    auto a_bits = reinterpret_cast<integers>(a);
    auto b_bits = reinterpret_cast<integers>(b);
    optimisation_barrier(a_bits);
    optimisation_barrier(b_bits);
    const integers a_magnitude = a_bits & std::numeric_limits<integer>::max();
    const integers b_magnitude = b_bits & std::numeric_limits<integer>::max();
    const integers a_order = a_bits < 0 ? -a_magnitude : a_magnitude;
    const integers b_order = b_bits < 0 ? -b_magnitude : b_magnitude;
    const auto b_wins =
        (Largest ? b_order > a_order : b_order < a_order) & (a_magnitude <= infinity);
    a = reinterpret_cast<simd<Value, Lanes>>((b_wins | (b_magnitude > infinity)) ? b_bits : a_bits);
  }
};

}  // namespace hvcore::detail
