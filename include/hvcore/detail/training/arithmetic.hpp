// The local arithmetic of a gradient_reducer in host memory: zeroing, the norm, and scaling.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <type_traits>

#include <hvcore/any_view.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail {

/// Works on contiguous tensors of floating-point elements.
class host_arithmetic {
 public:
  template <class Communicator>
  host_arithmetic(const Communicator& /*comm*/, cuda_stream /*stream*/) {}

  static void zero(mutable_bytes memory) { std::ranges::fill(memory, std::byte{}); }

  /// Returns the sum of the squares of all elements. The order of the additions is fixed, so every
  /// processor computes the same bits and the replicas of the model stay equal.
  static double squared_norm(std::span<const any_view> tensors) {
    // Eight independent sums let the compiler use SIMD instructions.
    std::array<double, 8> sums{};
    for_each(tensors, [&]<class T>(std::span<T> values) {
      std::array partial = sums;
      std::size_t index = 0;
      for (; index + partial.size() <= values.size(); index += partial.size()) {
        for (std::size_t lane = 0; lane < partial.size(); ++lane) {
          partial[lane] += square(values[index + lane]);
        }
      }
      for (; index < values.size(); ++index) {
        partial[0] += square(values[index]);
      }
      sums = partial;
    });
    double total = 0;
    for (const double sum : sums) {
      total += sum;
    }
    return total;
  }

  static void scale(std::span<const any_view> tensors, double factor) {
    for_each(tensors, [factor]<class T>(std::span<T> values) {
      for (T& value : values) {
        value = static_cast<T>(static_cast<wide_t<T>>(value) * static_cast<wide_t<T>>(factor));
      }
    });
  }

 private:
  template <class T>
  using wide_t = std::conditional_t<half_element<T>, float, T>;

  template <class T>
  static double square(T value) {
    const auto wide = static_cast<double>(static_cast<wide_t<T>>(value));
    return wide * wide;
  }

  template <class Visit>
  static void for_each(std::span<const any_view> tensors, Visit visit) {
    for (const any_view& tensor : tensors) {
      visit_element_type(tensor.element().type, [&]<class T>(element_row<T> /*row*/) {
        if constexpr (floating_element<T>) {
          visit(std::span(static_cast<T*>(tensor.data()), tensor.size()));
        }
      });
    }
  }
};

/// Selects the arithmetic for a memory space. cuda_arithmetic.hpp specializes it for cuda_space.
template <class Space>
struct arithmetic_in;

template <>
struct arithmetic_in<host_space> {
  using type = host_arithmetic;
};

}  // namespace hvcore::detail
