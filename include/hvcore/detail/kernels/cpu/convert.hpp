// The CPU kernels that convert to and from the half types. Compression uses them, and so does a
// hierarchical reduction, which widens half types to float.
#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include <hvcore/detail/kernels/cpu/simd.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail {

/// The arguments of a convert_kernel.
struct convert_job {
  const std::byte* from;
  std::byte* to;
  std::size_t count;
  double factor;
};

template <class From, class To>
struct element_conversion {
  static constexpr bool has_double = std::same_as<From, double> || std::same_as<To, double>;

  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void run(const convert_job& shared) {
    using block = simd_block<float, VectorBytes / sizeof(float), 1>;
    const convert_job job = shared;
    std::size_t done = 0;
    for (; done + block::size <= job.count; done += block::size) {
      block values;
      values.template load<From>(job.from + done * sizeof(From));
      values.multiply(static_cast<float>(job.factor));
      values.template store<To>(std::span(&job.to, 1), done * sizeof(To));
    }
    run_scalar(shared, done);
  }

  /// Converts the elements from `first` on, one at a time.
  [[gnu::noinline]] static void run_scalar(const convert_job& job, std::size_t first) {
    using wide = std::conditional_t<has_double, double, float>;
    for (std::size_t i = first; i < job.count; ++i) {
      const auto value =
          static_cast<arithmetic_t<From>>(load_unaligned<From>(job.from + i * sizeof(From)));
      const wide scaled = static_cast<wide>(value) * static_cast<wide>(job.factor);
      store_unaligned(job.to + i * sizeof(To), To(static_cast<arithmetic_t<To>>(scaled)));
    }
  }
};

/// Converts with no instructions beyond `set`. Conversions of double are not vectorised.
template <class From, class To>
void convert_with(instruction_set set, const convert_job& job) {
  if constexpr (element_conversion<From, To>::has_double) {
    element_conversion<From, To>::run_scalar(job, 0);
  } else {
    run_vectorised<element_conversion<From, To>>(set, job);
  }
}

/// The convert_kernel from `From` to `To`.
template <class From, class To>
void convert_elements(const std::byte* from, std::byte* to, std::size_t count, double factor) {
  convert_with<From, To>(best_instruction_set(), {from, to, count, factor});
}

}  // namespace hvcore::detail
