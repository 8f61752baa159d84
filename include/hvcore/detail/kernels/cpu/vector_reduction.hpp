// The vectorised loop that reduces several arrays into one.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <hvcore/detail/kernels/cpu/convert.hpp>
#include <hvcore/detail/kernels/cpu/simd.hpp>
#include <hvcore/detail/kernels/cpu/simd_ops.hpp>
#include <hvcore/detail/kernels/cpu/stripes.hpp>
#include <hvcore/reduction.hpp>

namespace hvcore::detail {

/// The operations that one instance of vector_reduction contains. `both` stands for the first two.
enum class op_family : std::uint8_t { arithmetic, selection, both, bitwise };

/// The arguments of a reduce_kernel.
struct reduce_job {
  reduce_rule rule;
  std::span<const std::byte* const> inputs;
  std::span<std::byte* const> outputs;
  std::size_t count;
};

/// A list of arrays with its first two pointers copied out. A loop can keep those in registers,
/// where it would otherwise reload them for each block.
template <class Pointer>
struct peeled_list {
  explicit peeled_list(std::span<const Pointer> all)
      : first(all.front()),
        second(all.size() > 1 ? all[1] : nullptr),
        rest(all.subspan(all.size() > 1 ? 2 : 1)) {}

  Pointer first;
  Pointer second;  ///< Null if the list has only one array.
  std::span<const Pointer> rest;
};

/// The vectorised reduction. It handles every rule for floating-point elements, and for integers
/// the rules that neither scale nor divide.
template <class T, op_family Family>
struct vector_reduction {
  using value = arithmetic_t<T>;

  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void run(const reduce_job& shared) {
    constexpr std::size_t lanes = VectorBytes / sizeof(value);
    // A local copy can stay in registers, whereas any store through std::byte* might change
    // `shared`.
    const reduce_job job = shared;
    const factors scale(job.rule);
    std::size_t done = 0;
    // Unrolling gains nothing where scalar conversions dominate, and is slow to compile there.
    if constexpr (has_sums && !has_scalar_conversion<T, lanes>) {
      if (job.rule.op == reduce_op::sum) {
        using block = std::conditional_t<std::same_as<T, bfloat16>, bfloat16_sum_block<lanes>,
                                         simd_block<value, lanes, half_element<T> ? 8 : 4>>;
        done = sum_long_blocks<block>(job, scale);
      }
    }
    for (; done + lanes <= job.count; done += lanes) {
      reduce_block<simd_block<value, lanes, 1>>(job, job.rule.op, done * sizeof(T), scale);
    }
    if (done < job.count) {
      run_scalar(shared, done);
    }
  }

  /// Reduces the elements from `first` on, one at a time.
  [[gnu::noinline]] static void run_scalar(const reduce_job& job, std::size_t first) {
    reduce_one_by_one(job, first);
  }

  /// Sums a few elements. With a constant rule, there are no factors to set up and test, which
  /// would take longer than the arithmetic.
  [[gnu::always_inline]] static void sum_few(std::span<const std::byte* const> inputs,
                                             std::span<std::byte* const> outputs,
                                             std::size_t count) {
    reduce_one_by_one({{}, inputs, outputs, count}, 0);
  }

 private:
  static constexpr bool has_sums = Family == op_family::arithmetic || Family == op_family::both;

  /// The scale factors of a rule, converted once to the type of the arithmetic.
  struct factors {
    explicit factors(const reduce_rule& rule)
        : before(static_cast<value>(rule.prescale)),
          divisor(static_cast<value>(rule.divisor)),
          reciprocal(static_cast<value>(1.0 / rule.divisor)),
          after(static_cast<value>(rule.postscale)),
          scales_before(rule.prescale != 1),
          divides(rule.divisor != 1),
          reciprocal_is_exact((rule.divisor & (rule.divisor - 1)) == 0),
          scales_after(rule.postscale != 1) {}

    value before, divisor, reciprocal, after;
    bool scales_before, divides, reciprocal_is_exact, scales_after;
  };

  [[gnu::always_inline]] static void reduce_one_by_one(const reduce_job& job, std::size_t first) {
    const factors scale(job.rule);
    for (; first < job.count; ++first) {
      reduce_block<simd_block<value, 1, 1>>(job, job.rule.op, first * sizeof(T), scale);
    }
  }

  /// The unrolled loop for sums, which are by far the commonest reduction. Returns how many
  /// elements it has reduced.
  ///
  /// The instruction count matters here even though memory is usually the bottleneck, because a
  /// core that has just powered up its wide vector units runs at a fraction of its speed.
  template <class Block>
  [[gnu::always_inline]] static std::size_t sum_long_blocks(const reduce_job& job,
                                                            const factors& scale) {
    stripe_walk<Block::size * sizeof(T)> walk(job.count * sizeof(T), job.inputs.size());
    const peeled_list inputs(job.inputs);
    const peeled_list outputs(job.outputs);
    const bool scales_total = scale.divides || scale.scales_after;
    for (; !walk.is_over(); walk.advance()) {
      Block total;
      walk.prefetch(inputs.first);
      load(total, inputs.first + walk.offset(), scale);
      if (inputs.second != nullptr) [[likely]] {
        add(total, inputs.second, walk, scale);
      }
      if (!inputs.rest.empty()) [[unlikely]] {
        for (const std::byte* const input : inputs.rest) {
          add(total, input, walk, scale);
        }
      }
      if (scales_total) [[unlikely]] {
        finish(total, scale);
      }
      total.template store<T>({&outputs.first, 1}, walk.offset());
      if (outputs.second != nullptr) [[likely]] {
        total.template store<T>({&outputs.second, 1}, walk.offset());
      }
      if (!outputs.rest.empty()) [[unlikely]] {
        total.template store<T>(outputs.rest, walk.offset());
      }
    }
    return walk.end() / sizeof(T);
  }

  template <class Block, class Walk>
  [[gnu::always_inline]] static void add(Block& total, const std::byte* input, const Walk& walk,
                                         const factors& scale) {
    Block next;
    walk.prefetch(input);
    load(next, input + walk.offset(), scale);
    combine(reduce_op::sum, total, next);
  }

  /// Reduces one block by any operation. The branches go the same way for every block, so they are
  /// predicted well. A copy of the loop for each case would cost more in compile time than it
  /// saves.
  template <class Block>
  [[gnu::always_inline]] static void reduce_block(const reduce_job& job, reduce_op op,
                                                  std::size_t offset, const factors& scale) {
    Block total;
    load(total, job.inputs.front() + offset, scale);
    for (const std::byte* const input : job.inputs.subspan(1)) {
      Block next;
      load(next, input + offset, scale);
      combine(op, total, next);
    }
    finish(total, scale);
    total.template store<T>(job.outputs, offset);
  }

  template <class Block>
  [[gnu::always_inline]] static void load(Block& block, const std::byte* from,
                                          [[maybe_unused]] const factors& scale) {
    block.template load<T>(from);
    if constexpr (floating_element<T>) {
      if (scale.scales_before) [[unlikely]] {
        block.multiply_unfused(scale.before);
      }
    }
  }

  template <class Block>
  [[gnu::always_inline]] static void combine(reduce_op op, Block& total, const Block& next) {
    if constexpr (Family == op_family::bitwise) {
      if (op == reduce_op::bit_and) {
        return total.template combine<bitwise_op<reduce_op::bit_and>>(next);
      }
      if (op == reduce_op::bit_or) {
        return total.template combine<bitwise_op<reduce_op::bit_or>>(next);
      }
      return total.template combine<bitwise_op<reduce_op::bit_xor>>(next);
    } else if constexpr (has_sums) {
      if (op == reduce_op::sum) {
        return total.template combine<arithmetic_op<false>>(next);
      }
      if (Family == op_family::arithmetic || op == reduce_op::product) {
        return total.template combine<arithmetic_op<true>>(next);
      }
    }
    if (op == reduce_op::min) {
      total.template combine<selection_op<false>>(next);
    } else {
      total.template combine<selection_op<true>>(next);
    }
  }

  /// Applies the divisor and the postscale factor.
  template <class Block>
  [[gnu::always_inline]] static void finish([[maybe_unused]] Block& total,
                                            [[maybe_unused]] const factors& scale) {
    if constexpr (floating_element<T>) {
      if (scale.divides && scale.reciprocal_is_exact) {
        total.multiply(scale.reciprocal);
      } else if (scale.divides) {
        total.divide(scale.divisor);
      }
      if (scale.scales_after) {
        total.multiply(scale.after);
      }
    }
  }
};

}  // namespace hvcore::detail
