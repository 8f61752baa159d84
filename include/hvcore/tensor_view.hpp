// tensor_view, the typed, non-owning description of a tensor that collectives take as an argument.
#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include <hvcore/fwd.hpp>
#include <hvcore/shape.hpp>
#include <hvcore/space.hpp>

namespace hvcore {

namespace detail {

/// A contiguous range whose elements outlive the expression that names it.
template <class Range>
concept viewable_range = requires { typename range_element_t<Range>; } &&
                         (std::is_lvalue_reference_v<Range> ||
                          std::ranges::enable_borrowed_range<std::remove_cvref_t<Range>>);

}  // namespace detail

/// A view of elements of type `T` that the caller owns, in the memory space `Space`. It is
/// trivially copyable, and does not keep the elements alive. Use a const `T` for a view that only
/// reads.
///
/// Collectives see the elements in the row-major order of the extents, wherever the strides put
/// them, so ranks may lay out one tensor differently. The constructors throw usage_error if the
/// size in bytes would overflow std::ptrdiff_t.
template <class T, class Space>
class tensor_view {
  static_assert(std::is_trivially_copyable_v<T>, "hvcore: elements must be trivially copyable");

 public:
  using element_type = T;
  using value_type = std::remove_cv_t<T>;
  using space = Space;

  /// Makes an empty view, whose shape is `{0}`.
  tensor_view() = default;

  /// Views a contiguous range, such as a std::vector, std::array or std::span, as one extent. A
  /// temporary container is not accepted, because the view would dangle.
  template <detail::viewable_range Range>
    requires std::constructible_from<std::span<T>, Range&>
  explicit tensor_view(Range&& range)
      : data_(std::span<T>(range).data()), layout_(std::span<T>(range).size(), sizeof(T)) {}

  /// Views contiguous elements in row-major order. `tensor_view(&x, {})` is a scalar.
  tensor_view(T* data, const shape& extents) : data_(data), layout_(extents, sizeof(T)) {}

  /// Views strided elements. `data` points to the element whose indices are all zero. Strides count
  /// elements and may be negative. Throws usage_error unless there is one for each extent.
  tensor_view(T* data, const shape& extents, const stride_list& strides)
      : data_(data), layout_(extents, strides, sizeof(T)) {}

  /// Converts a writable view to a read-only one.
  template <class Mutable>
    requires std::same_as<const Mutable, T> && (!std::is_const_v<Mutable>)
  tensor_view(const tensor_view<Mutable, Space>& other)  // NOLINT(*-explicit-*)
      : data_(other.data()), layout_(layout_of(other)) {}

  /// Returns the address of the element whose indices are all zero.
  [[nodiscard]] T* data() const { return data_; }

  /// Returns the number of elements.
  [[nodiscard]] std::size_t size() const { return layout_.count(); }

  /// Returns the size of the elements in bytes, without any gaps between them.
  [[nodiscard]] std::size_t size_bytes() const { return size() * sizeof(T); }

  /// Whether there are no elements.
  [[nodiscard]] bool empty() const { return size() == 0; }

  /// Returns the extents, outermost first.
  [[nodiscard]] const shape& extents() const { return layout_.extents(); }

  /// Returns one extent. `dimension` must be less than `extents().size()`.
  [[nodiscard]] std::size_t extent(std::size_t dimension) const { return extents()[dimension]; }

  /// Returns the distance between neighbouring elements along `dimension`, counted in elements.
  [[nodiscard]] std::ptrdiff_t stride(std::size_t dimension) const {
    return layout_.stride(dimension);
  }

  /// Whether the elements lie in row-major order with no gaps.
  [[nodiscard]] bool is_contiguous() const { return layout_.is_contiguous(); }

  /// Returns the element at `index` in row-major order. `index` must be less than size().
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

template <detail::viewable_range Range>
tensor_view(Range&&) -> tensor_view<detail::range_element_t<Range>>;

/// A view of elements in the memory of the communicator's GPU.
template <class T>
using cuda_view = tensor_view<T, cuda_space>;

}  // namespace hvcore
