// The kernels of one element type, as data. A program compiles the sets that it names.
#pragma once

#include <concepts>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include <hvcore/element.hpp>
#include <hvcore/kernels/adasum.hpp>
#include <hvcore/kernels/convert.hpp>
#include <hvcore/kernels/reduce.hpp>

namespace hvcore::detail {

struct kernel_set;

/// How an element type travels in compressed form.
struct codec {
  convert_kernel narrow = nullptr;
  convert_kernel widen = nullptr;
  const kernel_set* wire = nullptr;
};

struct kernel_set {
  reduce_kernel reduce = nullptr;
  dot_kernel dot = nullptr;        ///< Floating-point elements only.
  adasum_kernel adasum = nullptr;  ///< Likewise.
  codec to_float16{};              ///< float and double only.
  codec to_bfloat16{};             ///< Likewise.
};

template <class T>
constexpr kernel_set make_kernel_set();

template <class T>
inline constexpr kernel_set kernel_set_of = make_kernel_set<T>();

template <class T, class Wire>
constexpr codec make_codec() {
  return {&convert_elements<T, Wire>, &convert_elements<Wire, T>, &kernel_set_of<Wire>};
}

template <class T>
constexpr kernel_set make_kernel_set() {
  kernel_set set{.reduce = &reduce_elements<T>};
  if constexpr (floating_element<T>) {
    set.dot = &dot_elements<T>;
    set.adasum = &adasum_elements<T>;
  }
  if constexpr (std::floating_point<T>) {
    set.to_float16 = make_codec<T, float16>();
    set.to_bfloat16 = make_codec<T, bfloat16>();
  }
  return set;
}

/// The one C++ type that stands for each element_type.
template <class T>
using canonical_t = std::tuple_element_t<
    static_cast<std::size_t>(element_of<T>.type),
    std::tuple<std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t, std::uint16_t,
               std::uint32_t, std::uint64_t, float16, bfloat16, float, double, bool>>;

/// Null for a type that cannot be reduced.
template <class T>
constexpr const kernel_set* kernels_for() {
  if constexpr (reducible<std::remove_cv_t<T>>) {
    return &kernel_set_of<canonical_t<T>>;
  } else {
    return nullptr;
  }
}

}  // namespace hvcore::detail
