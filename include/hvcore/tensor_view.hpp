#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include <hvcore/shape.hpp>
#include <hvcore/space.hpp>

namespace hvcore {

namespace detail {

/// A contiguous range whose elements outlive the expression that names it.
template <class Range>
concept lasting_range = requires { typename range_element_t<Range>; } &&
                        (std::is_lvalue_reference_v<Range> ||
                         std::ranges::enable_borrowed_range<std::remove_cvref_t<Range>>);

}  // namespace detail

/// A view of elements that someone else owns. Trivially copyable. Collectives see the elements in
/// row-major order of the extents, wherever the strides put them.
template <class T, class Space = host_space>
class tensor_view {
  static_assert(std::is_trivially_copyable_v<T>, "hvcore: elements must be trivially copyable");

 public:
  using element_type = T;
  using value_type = std::remove_cv_t<T>;
  using space = Space;

  /// No elements.
  tensor_view() = default;

  /// One extent, over a contiguous range such as a std::vector, std::array or std::span.
  template <detail::lasting_range Range>
    requires std::constructible_from<std::span<T>, Range&>
  explicit tensor_view(Range&& range)
      : tensor_view(std::span<T>(range).data(), std::span<T>(range).size()) {}

  /// Contiguous elements. `tensor_view(&x, {})` is a scalar.
  tensor_view(T* data, const shape& extents) : data_(data), layout_(extents, sizeof(T)) {}

  /// `data` is the element whose indices are all zero. Strides count elements and may be negative.
  tensor_view(T* data, const shape& extents, const stride_list& strides)
      : data_(data), layout_(extents, strides, sizeof(T)) {}

  /// Adds const.
  template <class Mutable>
    requires std::same_as<const Mutable, T> && (!std::is_const_v<Mutable>)
  tensor_view(const tensor_view<Mutable, Space>& other)  // NOLINT(*-explicit-*)
      : data_(other.data()), layout_(layout_of(other)) {}

  [[nodiscard]] T* data() const { return data_; }

  /// The number of elements.
  [[nodiscard]] std::size_t size() const { return layout_.count(); }
  [[nodiscard]] std::size_t size_bytes() const { return size() * sizeof(T); }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] const shape& extents() const { return layout_.extents(); }
  [[nodiscard]] std::size_t extent(std::size_t dimension) const { return extents()[dimension]; }
  [[nodiscard]] std::ptrdiff_t stride(std::size_t dimension) const {
    return layout_.stride(dimension);
  }
  [[nodiscard]] bool is_contiguous() const { return layout_.is_contiguous(); }

  /// The element at `index` in row-major order.
  T& operator[](std::size_t index) const
    requires std::same_as<Space, host_space>
  {
    if (is_contiguous()) {
      return data_[index];
    }
    std::ptrdiff_t offset = 0;
    for (std::size_t d = extents().size(); d-- > 0; index /= extent(d)) {
      offset += static_cast<std::ptrdiff_t>(index % extent(d)) * stride(d);
    }
    return data_[offset];
  }

 private:
  friend const detail::layout& layout_of(const tensor_view& view) { return view.layout_; }

  T* data_ = nullptr;
  detail::layout layout_;
};

template <detail::lasting_range Range>
tensor_view(Range&&) -> tensor_view<detail::range_element_t<Range>>;

template <class T>
using cuda_view = tensor_view<T, cuda_space>;

}  // namespace hvcore
