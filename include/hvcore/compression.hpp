// Lossy compression of an allreduce: floating-point elements are transferred in a narrower type.
#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include <hvcore/detail/kernels/cpu/kernel_lookup.hpp>
#include <hvcore/detail/support/bytes.hpp>  // Users get const_bytes through this header.
#include <hvcore/element.hpp>
#include <hvcore/error.hpp>
#include <hvcore/reduction.hpp>

namespace hvcore {

/// How the elements of an allreduce are narrowed before they are sent. All ranks must agree on it.
/// Elements that a method does not apply to are sent as they are.
enum class compression : std::uint8_t {
  none,
  float16,   ///< Rounds float and double elements to this transfer type.
  bfloat16,  ///< Rounds float and double elements to this transfer type.

  /// Sends blocks of 8-bit values with a scale each, and sums them in float. It applies to sums and
  /// averages of float in host memory, and only where they cross a network. docs/api.md bounds the
  /// error.
  int8,
};

/// Returns the enumerator's name, or "unknown" for any other value.
constexpr std::string_view to_string(compression method) {
  switch (method) {
    case compression::none:
      return "none";
    case compression::float16:
      return "float16";
    case compression::bfloat16:
      return "bfloat16";
    case compression::int8:
      return "int8";
  }
  return "unknown";
}

namespace detail {

/// The element type in which `method` sends floats and doubles. It is `opaque` for `none` and
/// `int8`, and for a value that is not an enumerator.
constexpr element_type transfer_type(compression method) {
  switch (method) {
    case compression::none:
    case compression::int8:
      break;
    case compression::float16:
      return element_type::float16;
    case compression::bfloat16:
      return element_type::bfloat16;
  }
  return element_type::opaque;
}

/// Whether `method` is one of the enumerators. A caller can make other values with a cast.
constexpr bool is_enumerator(compression method) {
  return method == compression::none || method == compression::int8 ||
         transfer_type(method) != element_type::opaque;
}

/// Whether `method` changes the type in which elements of `type` are sent.
constexpr bool compresses(compression method, element_type type) {
  return transfer_type(method) != element_type::opaque && is_floating(type) && !is_half(type);
}

/// A `compression` as a member of an options struct, together with its CPU kernels. The constructor
/// is a template, so a header-only program compiles those kernels only if it sets the member.
class compression_choice {
 public:
  compression_choice() = default;

  template <std::same_as<compression> Method>
  constexpr compression_choice(Method method)  // NOLINT(*-explicit-*)
      : method_(method), kernels_(compression_kernels_for<Method>(transfer_type(method))) {}

  constexpr operator compression() const { return method_; }  // NOLINT(*-explicit-*)

  /// Returns null if there is no transfer type.
  [[nodiscard]] const compression_kernels* kernels() const { return kernels_; }

 private:
  compression method_ = compression::none;
  const compression_kernels* kernels_ = nullptr;
};

}  // namespace detail
}  // namespace hvcore
