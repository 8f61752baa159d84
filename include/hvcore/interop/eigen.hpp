// Converts Eigen's matrices, arrays, maps and blocks to views, and views to Eigen maps.
#pragma once

#include <Eigen/Core>

#include <concepts>
#include <type_traits>

#include <hvcore/half.hpp>
#include <hvcore/tensor_view.hpp>

namespace hvcore {
namespace detail {

template <class Derived>
void as_dense(const Eigen::DenseBase<Derived>&);

template <class T>
concept eigen_dense = requires(T& dense) { detail::as_dense(dense); };

/// `To` if `T` is `From`, and `T` otherwise. A const on `T` is kept.
template <class T, class From, class To>
using replaced_t = std::conditional_t<std::same_as<std::remove_const_t<T>, From>,
                                      std::conditional_t<std::is_const_v<T>, const To, To>, T>;

template <class T>
using from_eigen_t = replaced_t<replaced_t<T, Eigen::half, float16>, Eigen::bfloat16, bfloat16>;

template <class T>
using to_eigen_t = replaced_t<replaced_t<T, float16, Eigen::half>, bfloat16, Eigen::bfloat16>;

}  // namespace detail

/// Returns a view of the memory of a dense Eigen object, which must outlive the view. An object
/// that is a vector at compile time has one extent. Any other has the extents `{rows, columns}`,
/// whatever its storage order. Eigen's half types become float16 and bfloat16.
template <detail::eigen_dense Dense>
auto view_of(Dense&& dense) {
  using plain = std::remove_cvref_t<Dense>;
  static_assert((plain::Flags & Eigen::DirectAccessBit) != 0,
                "hvcore: this Eigen expression has no memory; evaluate it into a matrix");
  static_assert(
      std::is_lvalue_reference_v<Dense> || !std::is_base_of_v<Eigen::PlainObjectBase<plain>, plain>,
      "hvcore: a view of a temporary matrix would dangle");
  using element = detail::from_eigen_t<std::remove_pointer_t<decltype(dense.data())>>;
  auto* const data = reinterpret_cast<element*>(dense.data());
  if constexpr (plain::IsVectorAtCompileTime) {
    return tensor_view<element>(data, {dense.size()}, {dense.innerStride()});
  } else {
    return tensor_view<element>(data, {dense.rows(), dense.cols()},
                                {dense.rowStride(), dense.colStride()});
  }
}

/// Returns a row-major Eigen::Map of the elements of `view`. A view with one extent becomes a
/// column. Throws usage_error if the view has more than two extents, if the elements of a row are
/// not adjacent, or if its first stride is negative.
template <class T>
auto to_eigen(const tensor_view<T>& view) {
  using element = detail::to_eigen_t<T>;
  using matrix =
      Eigen::Matrix<std::remove_const_t<element>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using map = Eigen::Map<std::conditional_t<std::is_const_v<T>, const matrix, matrix>,
                         Eigen::Unaligned, Eigen::OuterStride<>>;
  const std::size_t rank = view.extents().size();
  if (rank > 2 || (rank == 2 && view.stride(1) != 1) || (rank != 0 && view.stride(0) < 0)) {
    detail::raise<usage_error>({"a view of shape ", detail::shape_text(view.extents()),
                                " is not a row-major matrix, as to_eigen needs"});
  }
  const auto extent = [&](std::size_t dimension) {
    return static_cast<Eigen::Index>(dimension < rank ? view.extent(dimension) : 1);
  };
  return map(reinterpret_cast<element*>(view.data()), extent(0), extent(1),
             Eigen::OuterStride<>(rank != 0 ? view.stride(0) : 1));
}

}  // namespace hvcore
