#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <hvcore/element.hpp>

namespace hvcore {

enum class reduce_op : std::uint8_t { sum, average, min, max, product, adasum };

constexpr std::string_view to_string(reduce_op op) {
  constexpr std::array<std::string_view, 6> names{"sum", "average", "min",
                                                  "max", "product", "adasum"};
  const auto index = static_cast<std::size_t>(op);
  return index < names.size() ? names[index] : "unknown";
}

/// The arithmetic of a reduction: `postscale * (op over inputs of prescale * input) / divisor`.
struct reduce_rule {
  reduce_op op = reduce_op::sum;  ///< Average is a sum here; `divisor` does the rest.
  int divisor = 1;
  double prescale = 1;
  double postscale = 1;
};

/// Combines `count` elements of each input, first input first, and writes the result to every
/// output. An output may be an input, but may not overlap one partly. Nothing needs alignment.
using reduce_kernel = void (*)(const reduce_rule& rule, std::span<const std::byte* const> inputs,
                               std::span<std::byte* const> outputs, std::size_t count);

/// A reduction of one element type, with the kernel that does it on the CPU.
struct reduction {
  element_info element{};
  reduce_rule rule{};
  reduce_kernel kernel = nullptr;
};

}  // namespace hvcore
