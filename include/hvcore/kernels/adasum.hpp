// The two steps of adasum(a, b) = (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b.
#pragma once

#include <cstddef>

#include <hvcore/kernels/simd.hpp>
#include <hvcore/support/bytes.hpp>

namespace hvcore::detail {

struct dot_products {
  double ab = 0;
  double aa = 0;
  double bb = 0;
};

using dot_kernel = dot_products (*)(const std::byte* a, const std::byte* b, std::size_t count);

/// Replaces part of `a` by that part of adasum(a, b), given the products of the whole vectors.
using adasum_kernel = void (*)(std::byte* a, const std::byte* b, std::size_t count,
                               const dot_products& whole);

template <class T>
double element_as_double(const std::byte* array, std::size_t index) {
  const auto value = static_cast<arithmetic_t<T>>(load_unaligned<T>(array + index * sizeof(T)));
  return static_cast<double>(value);
}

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

/// The square root of the smallest normal double.
inline constexpr double negligible_squared_norm = 0x1p-511;

inline double adasum_coefficient(double dot, double squared_norm) {
  return squared_norm < negligible_squared_norm ? 1 : 1 - dot / (2 * squared_norm);
}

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
