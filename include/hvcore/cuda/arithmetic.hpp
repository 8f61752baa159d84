// The arithmetic of a reduction, for one element. It gives the bits of kernels/reduce.hpp.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include <hvcore/cuda/element.hpp>
#include <hvcore/reduction.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// Whether a reduction of integers needs `scaled_integers`.
inline bool scales(const reduce_rule& rule) {
  return rule.divisor != 1 || rule.prescale != 1 || rule.postscale != 1;
}

/// bool is reduced as the bytes 0 and 1.
inline reduce_rule rule_for_kernels(const reduction& how) {
  if (how.element.type != element_type::boolean) {
    return how.rule;
  }
  const bool is_or = how.rule.op == reduce_op::sum || how.rule.op == reduce_op::max;
  return {.op = is_or ? reduce_op::max : reduce_op::min};
}

/// Integers wrap. NaN wins a minimum or maximum, wherever it stands.
template <class Value>
__device__ Value combine(reduce_op op, Value a, Value b) {
  if (op == reduce_op::min || op == reduce_op::max) {
    // NOLINTNEXTLINE(misc-redundant-expression)
    return (op == reduce_op::min ? b < a : b > a) || b != b ? b : a;
  }
  if constexpr (std::is_integral_v<Value>) {
    using wrapping = std::conditional_t<sizeof(Value) == 8, std::uint64_t, std::uint32_t>;
    const auto x = static_cast<wrapping>(+a);
    const auto y = static_cast<wrapping>(+b);
    return static_cast<Value>(op == reduce_op::sum ? x + y : x * y);
  } else {
    return op == reduce_op::sum ? a + b : multiply(a, b);
  }
}

/// Floating-point elements, and integers that need no scaling. A policy says how an element enters
/// the running total, how the total leaves as an element, and how many a thread does at once.
template <class T>
struct plain_elements {
  using element = T;
  using total = wide_t<T>;
  static constexpr std::size_t width = vector_width<T>;

  __device__ static total enter(T value, [[maybe_unused]] const reduce_rule& rule) {
    if constexpr (std::is_integral_v<T>) {
      return value;
    } else {
      return multiply(widen(value), static_cast<total>(rule.prescale));
    }
  }

  __device__ static T leave(total value, [[maybe_unused]] const reduce_rule& rule) {
    if constexpr (!std::is_integral_v<T>) {
      value = rule.divisor != 1 ? divide(value, static_cast<total>(rule.divisor)) : value;
      value = multiply(value, static_cast<total>(rule.postscale));
    }
    return narrow<T>(value);
  }
};

/// Integers that are scaled or averaged: totals have 64 bits, and only a factor goes through
/// double.
template <class T>
struct scaled_integers {
  using element = T;
  using total = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  static constexpr std::size_t width = 1;

  __device__ static total enter(T value, const reduce_rule& rule) {
    return +scale(value, rule.prescale);
  }

  __device__ static T leave(total value, const reduce_rule& rule) {
    return scale(static_cast<T>(value / static_cast<total>(rule.divisor)), rule.postscale);
  }

 private:
  static constexpr T lowest = std::numeric_limits<T>::min();
  static constexpr T highest = std::numeric_limits<T>::max();

  __device__ static T scale(T value, double factor) {
    const double scaled = static_cast<double>(value) * factor;
    if (factor == 1) {
      return value;
    }
    if (scaled >= static_cast<double>(highest)) {
      return highest;
    }
    return scaled <= static_cast<double>(lowest) ? T{lowest} : static_cast<T>(scaled);
  }
};

/// Returns `visit(policy)`.
template <class Visit>
auto with_arithmetic(element_type type, bool scaled, Visit visit) {
  return with_type(type, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      if (scaled) {
        return visit(scaled_integers<T>{});
      }
    }
    return visit(plain_elements<T>{});
  });
}

/// Reduces a stripe of `count` arrays, first to last. `array(i)` gives each.
template <class Policy, class Array, class Stripe>
__device__ pack<typename Policy::element, Stripe::size> reduce_stripe(const reduce_rule& rule,
                                                                      std::size_t count,
                                                                      Array array, Stripe where) {
  using element = typename Policy::element;
  pack<typename Policy::total, Stripe::size> totals;
  pack<element, Stripe::size> next = load<element>(array(0), where);
#pragma unroll
  for (std::size_t i = 0; i < Stripe::size; ++i) {
    totals.values[i] = Policy::enter(next.values[i], rule);
  }
#pragma unroll 1
  for (std::size_t source = 1; source < count; ++source) {
    next = load<element>(array(source), where);
#pragma unroll
    for (std::size_t i = 0; i < Stripe::size; ++i) {
      totals.values[i] = combine(rule.op, totals.values[i], Policy::enter(next.values[i], rule));
    }
  }
#pragma unroll
  for (std::size_t i = 0; i < Stripe::size; ++i) {
    next.values[i] = Policy::leave(totals.values[i], rule);
  }
  return next;
}

}  // namespace HVCORE_CUDA_NAMESPACE
