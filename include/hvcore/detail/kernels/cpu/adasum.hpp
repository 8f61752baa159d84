// The CPU kernels of Adasum, which combines two vectors as
//
//     adasum(a, b) = (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b.
//
// One kernel computes the dot products and another the weighted sum, because ranks that each hold
// part of a vector must add up their dot products in between. Both compute in double.
#pragma once

#include <cstddef>

#include <hvcore/detail/kernels/cpu/kernel_set.hpp>
#include <hvcore/detail/kernels/cpu/simd.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail {

template <class T>
double element_as_double(const std::byte* array, std::size_t index) {
  const auto value = static_cast<arithmetic_t<T>>(load_unaligned<T>(array + index * sizeof(T)));
  return static_cast<double>(value);
}

/// The dot_kernel of `T`.
template <class T>
dot_products dot_elements(const std::byte* a, const std::byte* b, std::size_t count) {
  dot_products sums;
  for (std::size_t i = 0; i < count; ++i) {
    const double x = element_as_double<T>(a, i);
    const double y = element_as_double<T>(b, i);
    sums.ab += x * y;
    sums.aa += x * x;
    sums.bb += y * y;
  }
  return sums;
}

/// Returns the weight of a vector in the sum. A zero vector gets 1, which avoids a division by
/// zero.
inline double adasum_coefficient(double dot, double squared_norm) {
  return squared_norm < negligible_squared_norm ? 1 : 1 - dot / (2 * squared_norm);
}

/// The adasum_kernel of `T`.
template <class T>
void adasum_elements(std::byte* a, const std::byte* b, std::size_t count,
                     const dot_products& whole) {
  const double weight_a = adasum_coefficient(whole.ab, whole.aa);
  const double weight_b = adasum_coefficient(whole.ab, whole.bb);
  for (std::size_t i = 0; i < count; ++i) {
    const double sum =
        weight_a * element_as_double<T>(a, i) + weight_b * element_as_double<T>(b, i);
    store_unaligned(a + i * sizeof(T), T(static_cast<arithmetic_t<T>>(sum)));
  }
}

}  // namespace hvcore::detail
