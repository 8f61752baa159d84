#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include <hvcore/kernels/convert.hpp>
#include <hvcore/kernels/kernel_set.hpp>

namespace hvcore {

/// The type in which float and double elements travel. Other elements travel as they are.
enum class compression : std::uint8_t { none, float16, bfloat16 };

constexpr std::string_view to_string(compression wire) {
  if (wire == compression::none) {
    return "none";
  }
  return wire == compression::float16 ? "float16" : "bfloat16";
}

namespace detail {

/// Converts one element type to and from the type on the wire.
struct codec {
  convert_kernel narrow = nullptr;
  convert_kernel widen = nullptr;
};

struct wire_kernels {
  const kernel_set* wire;
  codec for_float;
  codec for_double;
};

template <class Wire>
inline constexpr wire_kernels wire_kernels_of{
    &kernel_set_of<Wire>,
    {&convert_elements<float, Wire>, &convert_elements<Wire, float>},
    {&convert_elements<double, Wire>, &convert_elements<Wire, double>}};

/// A `compression` as a field of options. Giving it a value is what compiles the kernels, so a
/// program that does not compress does not pay for them.
class compression_choice {
 public:
  compression_choice() = default;

  template <std::same_as<compression> Choice, class Half = float16, class Brain = bfloat16>
  constexpr compression_choice(Choice wire)  // NOLINT(*-explicit-*)
      : wire_(wire),
        kernels_(wire == compression::float16 ? &wire_kernels_of<Half> : &wire_kernels_of<Brain>) {}

  constexpr operator compression() const { return wire_; }  // NOLINT(*-explicit-*)

  [[nodiscard]] const wire_kernels* kernels() const { return kernels_; }

 private:
  compression wire_ = compression::none;
  const wire_kernels* kernels_ = nullptr;
};

}  // namespace detail
}  // namespace hvcore
