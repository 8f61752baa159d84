// What a tensor may hold, at compile time and at run time.
#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include <hvcore/half.hpp>
#include <hvcore/support/text.hpp>

// CUDA's half types, which have the bits of ours.
struct __half;         // NOLINT(*-identifier*)
struct __nv_bfloat16;  // NOLINT(*-identifier*)

namespace hvcore {
namespace detail {

/// The type whose kernels serve `T`.
template <class T>
using stored_t =
    std::conditional_t<std::same_as<T, __half>, float16,
                       std::conditional_t<std::same_as<T, __nv_bfloat16>, bfloat16, T>>;

}  // namespace detail

enum class element_type : std::uint8_t {
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  boolean,
  opaque,  ///< Any other trivially copyable type: it can be moved but not reduced.
};

template <class T>
concept half_element = std::same_as<T, float16> || std::same_as<T, bfloat16>;

template <class T>
concept floating_element = std::same_as<T, float> || std::same_as<T, double> || half_element<T>;

/// A type that reductions accept.
template <class T>
concept reducible = floating_element<detail::stored_t<T>> || (std::integral<T> && sizeof(T) <= 8);

/// An element type as a value.
struct element_info {
  element_type type = element_type::opaque;
  std::uint32_t size = 1;

  friend bool operator==(element_info, element_info) = default;
};

namespace detail {

template <class T>
constexpr element_type classify() {
  if constexpr (!reducible<T>) {
    return element_type::opaque;
  } else if constexpr (std::same_as<T, bool>) {
    return element_type::boolean;
  } else if constexpr (std::integral<T>) {
    // By width and sign, so that long and long long are one type on the wire.
    const auto narrowest = std::is_signed_v<T> ? element_type::int8 : element_type::uint8;
    return static_cast<element_type>(static_cast<int>(narrowest) + std::countr_zero(sizeof(T)));
  } else if constexpr (half_element<T>) {
    return std::same_as<T, float16> ? element_type::float16 : element_type::bfloat16;
  } else {
    return std::same_as<T, float> ? element_type::float32 : element_type::float64;
  }
}

constexpr bool is_floating(element_type type) {
  return type >= element_type::float16 && type <= element_type::float64;
}

}  // namespace detail

template <class T>
inline constexpr element_info element_of{detail::classify<detail::stored_t<std::remove_cv_t<T>>>(),
                                         sizeof(T)};

[[gnu::cold]] inline std::string to_string(element_info element) {
  constexpr std::array<std::string_view, 13> names{
      "int8",   "int16",   "int32",    "int64",   "uint8",   "uint16", "uint32",
      "uint64", "float16", "bfloat16", "float32", "float64", "bool"};
  const auto index = static_cast<std::size_t>(element.type);
  return index < names.size() ? std::string(names[index])
                              : detail::concat({"a type of ", element.size, " bytes"}).str();
}

}  // namespace hvcore
