// The kernels of one element type, as data. A program compiles the sets that it names.
#pragma once

#include <type_traits>

#include <hvcore/element.hpp>
#include <hvcore/kernels/adasum.hpp>
#include <hvcore/kernels/reduce.hpp>

namespace hvcore::detail {

struct kernel_set {
  reduce_kernel reduce = nullptr;
  dot_kernel dot = nullptr;        ///< Floating-point elements only.
  adasum_kernel adasum = nullptr;  ///< Likewise.
};

template <class T>
inline constexpr kernel_set kernel_set_of{&reduce_elements<T>};

template <floating_element T>
inline constexpr kernel_set kernel_set_of<T>{&reduce_elements<T>, &dot_elements<T>,
                                             &adasum_elements<T>};

/// Null for a type that cannot be reduced.
template <class T>
constexpr const kernel_set* kernels_for() {
  if constexpr (reducible<std::remove_cv_t<T>>) {
    return &kernel_set_of<stored_t<std::remove_cv_t<T>>>;
  } else {
    return nullptr;
  }
}

}  // namespace hvcore::detail
