// The CPU kernels that reduce several arrays into one. Each element is combined in the order of the
// inputs, and with the same roundings on every instruction set, so results are reproducible.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <type_traits>

#include <hvcore/detail/kernels/cpu/convert.hpp>
#include <hvcore/detail/kernels/cpu/simd.hpp>
#include <hvcore/detail/kernels/cpu/vector_reduction.hpp>
#include <hvcore/detail/support/bytes.hpp>
#include <hvcore/reduction.hpp>

namespace hvcore::detail {

/// Whether `op` selects one of its operands, as opposed to computing a new value from them.
constexpr bool is_selection(reduce_op op) {
  switch (op) {
    case reduce_op::min:
    case reduce_op::max:
      return true;
    case reduce_op::sum:
    case reduce_op::product:
    case reduce_op::bit_and:
    case reduce_op::bit_or:
    case reduce_op::bit_xor:
    case reduce_op::average:  // The engine turns this and Adasum into other work.
    case reduce_op::adasum:
      break;
  }
  return false;
}

/// Multiplies in double, truncates toward zero and saturates. A factor of 1 returns `value` itself,
/// since double cannot hold every 64-bit integer.
template <std::integral T>
T scale_integer(T value, double factor) {
  using limits = std::numeric_limits<T>;
  if (factor == 1) {
    return value;
  }
  const double scaled = static_cast<double>(value) * factor;
  if (scaled >= static_cast<double>(limits::max())) {
    return limits::max();
  }
  return scaled <= static_cast<double>(limits::min()) ? limits::min() : static_cast<T>(scaled);
}

/// Performs an integer reduction that scales or divides. It accumulates in 64 bits, so that the sum
/// behind an average does not wrap in a narrower type.
template <std::integral T>
void reduce_scaled_integers(const reduce_job& job) {
  using wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  const auto combine = [op = job.rule.op](wide a, wide b) {
    const auto x = static_cast<std::uint64_t>(a);
    const auto y = static_cast<std::uint64_t>(b);
    if (is_selection(op)) {
      return (op == reduce_op::min) == (b < a) ? b : a;
    }
    return static_cast<wide>(op == reduce_op::sum ? x + y : x * y);
  };
  for (std::size_t offset = 0; offset < job.count * sizeof(T); offset += sizeof(T)) {
    const auto load = [&](const std::byte* input) {
      return static_cast<wide>(scale_integer(load_unaligned<T>(input + offset), job.rule.prescale));
    };
    wide total = load(job.inputs.front());
    for (const std::byte* const input : job.inputs.subspan(1)) {
      total = combine(total, load(input));
    }
    const auto reduced = static_cast<T>(total / static_cast<wide>(job.rule.divisor));
    for (std::byte* const output : job.outputs) {
      store_unaligned(output + offset, scale_integer(reduced, job.rule.postscale));
    }
  }
}

/// Most vectors hold at least this many elements.
inline constexpr std::size_t least_vector_length = 4;

/// Runs a vector_reduction with the widest vectors that `set` has and that the job can fill.
template <class T, op_family Family>
[[gnu::always_inline]] inline void run_reduction(instruction_set set, const reduce_job& job) {
  using kernel = vector_reduction<T, Family>;
  if (job.count < least_vector_length) {
    return kernel::run_scalar(job, 0);
  }
  const bool fills_wide_vector = job.count * sizeof(arithmetic_t<T>) >= 64;
  run_vectorised<kernel>(fills_wide_vector ? set : instruction_set::portable, job);
}

template <class T>
void reduce_with(instruction_set set, reduce_job job);

/// Reduces 8-bit floats with the kernels of float, a piece at a time. The conversions take most of
/// the time, so a kernel of their own would gain little and be slow to compile.
template <float8_element T>
void reduce_as_floats(instruction_set set, const reduce_job& job) {
  constexpr std::size_t piece = 1024;
  alignas(cache_line) std::array<std::byte, piece * sizeof(float)> total;
  alignas(cache_line) std::array<std::byte, piece * sizeof(float)> next;
  const std::array<const std::byte*, 2> terms{total.data(), next.data()};
  const std::array result{total.data()};
  const reduce_rule finishing{.divisor = job.rule.divisor, .postscale = job.rule.postscale};
  for (std::size_t first = 0; first < job.count; first += piece) {
    const std::size_t count = job.count - first < piece ? job.count - first : piece;
    const auto widen = [&](const std::byte* input, std::byte* to) {
      convert_with<T, float>(set, {input + first, to, count, job.rule.prescale});
    };
    widen(job.inputs.front(), total.data());
    for (const std::byte* const input : job.inputs.subspan(1)) {
      widen(input, next.data());
      reduce_with<float>(set, {{.op = job.rule.op}, terms, result, count});
    }
    if (scales(finishing)) {
      reduce_with<float>(set, {finishing, std::span(terms).first(1), result, count});
    }
    convert_with<float, T>(set, {total.data(), next.data(), count, 1});
    for (std::byte* const output : job.outputs) {
      copy_bytes(output + first, next.data(), count);
    }
  }
}

/// Performs any reduction of `T`s, using no instructions beyond `set`.
template <class T>
void reduce_with(instruction_set set, reduce_job job) {
  if constexpr (std::integral<T>) {
    if (is_bitwise(job.rule.op)) {
      // The width of an element makes no difference, so the kernel of bytes serves all.
      job.count *= sizeof(T);
      return run_reduction<std::uint8_t, op_family::bitwise>(set, job);
    }
  }
  if constexpr (complex_element<T>) {
    // A sum, and scaling by a real factor, treat the two parts alike.
    job.count *= 2;
    reduce_with<typename T::part>(set, job);
  } else if constexpr (float8_element<T>) {
    reduce_as_floats<T>(set, job);
  } else if constexpr (std::same_as<T, bool>) {
    const bool is_or = job.rule.op == reduce_op::sum || job.rule.op == reduce_op::max;
    job.rule.op = is_or ? reduce_op::max : reduce_op::min;
    run_reduction<std::uint8_t, op_family::selection>(set, job);
  } else if constexpr (std::integral<T>) {
    if (scales(job.rule)) {
      reduce_scaled_integers<T>(job);
    } else if (is_selection(job.rule.op)) {
      run_reduction<T, op_family::selection>(set, job);
    } else {
      // Wrapping sums and products have the same bits for either sign, so one kernel serves both.
      run_reduction<std::make_unsigned_t<T>, op_family::arithmetic>(set, job);
    }
  } else {
    run_reduction<T, op_family::both>(set, job);
  }
}

/// This is out of line, so that a short sum does not pay for its stack frame.
template <class T>
[[gnu::noinline]] void reduce_with_best(const reduce_rule& rule,
                                        std::span<const std::byte* const> inputs,
                                        std::span<std::byte* const> outputs, std::size_t count) {
  reduce_with<T>(best_instruction_set(), {rule, inputs, outputs, count});
}

/// The reduce_kernel of `T`.
template <class T>
void reduce_elements(const reduce_rule& rule, std::span<const std::byte* const> inputs,
                     std::span<std::byte* const> outputs, std::size_t count) {
  if constexpr (std::floating_point<T>) {
    if (count < least_vector_length && rule.op == reduce_op::sum && !scales(rule)) {
      return vector_reduction<T, op_family::both>::sum_few(inputs, outputs, count);
    }
  }
  reduce_with_best<T>(rule, inputs, outputs, count);
}

}  // namespace hvcore::detail
