// Converts std::mdspan to a view, and also Kokkos's mdspan and cuda::std::mdspan. It includes none
// of their headers, so it works in C++20.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <tuple>

#include <hvcore/tensor_view.hpp>

namespace hvcore {

/// A type with the interface of std::mdspan.
template <class Span>
concept mdspan_like = requires(const Span& span) {
  typename Span::element_type;
  typename Span::reference;
  { Span::rank() } -> std::convertible_to<std::size_t>;
  { span.is_strided() } -> std::convertible_to<bool>;
  span.data_handle();
  span.mapping();
};

/// Returns a view of the elements of `span`, with the same extents and strides. For GPU memory,
/// write `view_of<cuda_space>(span)`. Throws usage_error if the span's layout is not strided.
template <class Space = host_space, mdspan_like Span>
tensor_view<typename Span::element_type, Space> view_of(const Span& span) {
  using element = typename Span::element_type;
  static_assert(std::same_as<typename Span::reference, element&> &&
                    std::convertible_to<decltype(span.data_handle()), element*>,
                "hvcore: the mdspan's accessor must refer to plain elements");
  if (!span.is_strided()) {
    detail::raise<usage_error>({"the mdspan's layout has no strides"});
  }
  shape extents;
  stride_list strides;
  if constexpr (Span::rank() != 0) {
    for (std::size_t dimension = 0; dimension < Span::rank(); ++dimension) {
      extents.push_back(span.extent(dimension));
      strides.push_back(span.stride(dimension));
    }
  }
  if (detail::element_count(extents, sizeof(element)) == 0) {
    return {span.data_handle(), extents};
  }
  const std::array<typename Span::index_type, Span::rank()> origin{};
  return {span.data_handle() + std::apply(span.mapping(), origin), extents, strides};
}

}  // namespace hvcore
