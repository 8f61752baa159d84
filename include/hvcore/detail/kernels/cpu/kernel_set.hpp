// The CPU kernels as function pointers. The engine and the backends call kernels only through these
// types, so they are not templates on the element type, and they do not include the kernels' code.
#pragma once

#include <cstddef>
#include <span>

#include <hvcore/reduction.hpp>

namespace hvcore::detail {

/// The three dot products of two vectors `a` and `b` that Adasum needs.
struct dot_products {
  double ab = 0;
  double aa = 0;
  double bb = 0;
};

/// Adasum takes a vector for zero if its squared norm is below this, which is the square root of
/// the smallest normal double.
inline constexpr double negligible_squared_norm = 0x1p-511;

/// Returns the dot products of `count` elements of `a` and `b`.
using dot_kernel = dot_products (*)(const std::byte* a, const std::byte* b, std::size_t count);

/// Replaces part of `a` by that part of adasum(a, b), given the dot products of the whole vectors.
using adasum_kernel = void (*)(std::byte* a, const std::byte* b, std::size_t count,
                               const dot_products& whole);

/// Converts `count` elements, and multiplies each by `factor` in the wider of the two types.
using convert_kernel = void (*)(const std::byte* from, std::byte* to, std::size_t count,
                                double factor);

/// The kernels of one element type.
struct kernel_set {
  reduce_kernel reduce = nullptr;
  dot_kernel dot = nullptr;        ///< Null unless the elements are floating-point.
  adasum_kernel adasum = nullptr;  ///< Null unless the elements are floating-point.
};

/// The conversions from float or double to a half type, and back.
struct codec {
  convert_kernel narrow = nullptr;
  convert_kernel widen = nullptr;
};

/// The kernels that a compressed allreduce needs for one transfer type.
struct compression_kernels {
  const kernel_set* transfer = nullptr;  ///< The kernels of the transfer type itself.
  codec for_float;
  codec for_double;
};

/// compression::int8 cuts an array of floats into blocks of this many, and pads the last.
inline constexpr std::size_t quantised_block_length = 128;

/// The bytes of a quantised block: a scale, and one byte for each element.
inline constexpr std::size_t quantised_block_size = sizeof(float) + quantised_block_length;

/// The kernels of compression::int8. Each `count` is a number of floats.
struct quantiser {
  void (*quantise)(const std::byte* floats, std::byte* blocks, std::size_t count);

  /// Sums the values of one or more quantised arrays, in float and in the order of the arrays.
  void (*sum)(std::span<const std::byte* const> arrays, std::byte* floats, std::size_t count);
};

}  // namespace hvcore::detail
