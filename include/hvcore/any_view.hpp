// Views whose element type and space are known at run time: a framework's, or those of a group.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

#include <hvcore/element.hpp>
#include <hvcore/kernels/kernel_set.hpp>
#include <hvcore/tensor_view.hpp>

namespace hvcore {
namespace detail {

/// A view without its type. It refers to the layout of the view it was made from.
struct raw_view {
  std::byte* data = nullptr;  ///< Written through only if that view allowed it.
  element_info element{};
  const kernel_set* kernels = nullptr;
  const layout* where = nullptr;
  bool on_device = false;
};

/// Whether the element type's CPU kernels are wanted, and therefore compiled.
enum class with_kernels : bool { no, yes };

template <with_kernels Kernels, class T, class Space>
raw_view erase_type(const tensor_view<T, Space>& view) {
  // NOLINTNEXTLINE(*-const-cast): see raw_view::data.
  auto* const data = const_cast<std::remove_cv_t<T>*>(view.data());
  raw_view raw{reinterpret_cast<std::byte*>(data), element_of<T>, nullptr, &layout_of(view),
               is_device_space<Space>};
  if constexpr (Kernels == with_kernels::yes && !is_device_space<Space>) {
    raw.kernels = kernels_for<T>();
  }
  return raw;
}

template <with_kernels, class Void>
raw_view erase_type(const tensor_view<Void, any_space>& view) {
  return raw_view_of(view);
}

/// Calls `visit(T{})` for the reducible `T` that `type` stands for.
template <class Visit>
auto visit_element_type(element_type type, Visit visit) {
  switch (type) {
    case element_type::int8:
      return visit(std::int8_t{});
    case element_type::int16:
      return visit(std::int16_t{});
    case element_type::int32:
      return visit(std::int32_t{});
    case element_type::int64:
      return visit(std::int64_t{});
    case element_type::uint8:
      return visit(std::uint8_t{});
    case element_type::uint16:
      return visit(std::uint16_t{});
    case element_type::uint32:
      return visit(std::uint32_t{});
    case element_type::uint64:
      return visit(std::uint64_t{});
    case element_type::float16:
      return visit(float16{});
    case element_type::bfloat16:
      return visit(bfloat16{});
    case element_type::float32:
      return visit(float{});
    case element_type::float64:
      return visit(double{});
    case element_type::boolean:
      return visit(bool{});
    default:
      raise<usage_error>({"that element_type does not say how large an element is"});
  }
}

template <class T, class Space>
void check_holds(element_info element, bool on_device) {
  if (element != element_of<T>) {
    raise<usage_error>(
        {"the tensor holds ", to_string(element), ", not ", to_string(element_of<T>)});
  }
  if (on_device != is_device_space<Space>) {
    raise<usage_error>({"the tensor is in ", space_name(on_device)});
  }
}

}  // namespace detail

/// `Void` is `void`, or `const void` for a view that only reads. Any tensor_view converts to this,
/// and every collective but sparse_allreduce takes it.
template <class Void>
class tensor_view<Void, any_space> {
  static_assert(std::is_void_v<Void>, "hvcore: a view in any_space has no element type");

 public:
  using value_type = void;
  using space = any_space;

  tensor_view() = default;

  template <class T, class Space>
    requires std::convertible_to<T*, Void*>
  tensor_view(const tensor_view<T, Space>& view)  // NOLINT(*-explicit-*)
      : tensor_view(detail::erase_type<detail::with_kernels::yes>(view)) {}

  /// Without `strides` it is contiguous. Using this compiles the kernels of every type.
  tensor_view(Void* data, element_type type, const shape& extents, const stride_list& strides = {},
              bool on_device = false)
      : data_(data), on_device_(on_device) {
    detail::visit_element_type(type, [&]<class T>(T /*element*/) {
      element_ = element_of<T>;
      kernels_ = detail::kernels_for<T>();
    });
    layout_ = strides.empty() ? detail::layout(extents, element_.size)
                              : detail::layout(extents, strides, element_.size);
  }

  [[nodiscard]] Void* data() const { return data_; }
  [[nodiscard]] element_info element() const { return element_; }
  [[nodiscard]] bool on_device() const { return on_device_; }
  [[nodiscard]] std::size_t size() const { return layout_.count(); }
  [[nodiscard]] std::size_t size_bytes() const { return size() * element_.size; }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] const shape& extents() const { return layout_.extents(); }
  [[nodiscard]] std::size_t extent(std::size_t dimension) const { return extents()[dimension]; }
  [[nodiscard]] std::ptrdiff_t stride(std::size_t dimension) const {
    return layout_.stride(dimension);
  }
  [[nodiscard]] bool is_contiguous() const { return layout_.is_contiguous(); }

  /// Throws usage_error unless the elements are `T`s in `Space`.
  template <class T, class Space = host_space>
  [[nodiscard]] auto view() const {
    using held = std::conditional_t<std::is_const_v<Void>, const T, T>;
    detail::check_holds<T, Space>(element_, on_device_);
    stride_list strides;
    for (std::size_t dimension = 0; dimension < extents().size(); ++dimension) {
      strides.push_back(stride(dimension));
    }
    return tensor_view<held, Space>(static_cast<held*>(data_), extents(), strides);
  }

  /// Other, contiguous elements of the same type and space.
  [[nodiscard]] tensor_view rebind(Void* data, const shape& extents) const {
    tensor_view other = *this;
    other.data_ = data;
    other.layout_ = {extents, element_.size};
    return other;
  }

 private:
  explicit tensor_view(const detail::raw_view& raw)
      : data_(raw.data),
        element_(raw.element),
        kernels_(raw.kernels),
        layout_(*raw.where),
        on_device_(raw.on_device) {}

  friend detail::raw_view raw_view_of(const tensor_view& view) {
    // NOLINTNEXTLINE(*-const-cast): see raw_view::data.
    auto* const data = const_cast<std::byte*>(static_cast<const std::byte*>(view.data_));
    return {data, view.element_, view.kernels_, &view.layout_, view.on_device_};
  }

  Void* data_ = nullptr;
  element_info element_{};
  const detail::kernel_set* kernels_ = nullptr;
  detail::layout layout_;
  bool on_device_ = false;
};

using any_view = tensor_view<void, any_space>;
using any_const_view = tensor_view<const void, any_space>;

namespace detail {

template <with_kernels>
raw_view erase_type(const raw_view& view) {
  return view;
}

/// Refers to an array of views of any one type.
class view_list {
 public:
  view_list() = default;

  template <with_kernels Kernels, class View>
  static view_list of(const View* views, std::size_t size = 1) {
    view_list list;
    list.views_ = views;
    list.size_ = size;
    list.at_ = [](const void* array, std::size_t index) {
      return erase_type<Kernels>(static_cast<const View*>(array)[index]);
    };
    return list;
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  raw_view operator[](std::size_t index) const { return at_(views_, index); }

 private:
  const void* views_ = nullptr;
  std::size_t size_ = 0;
  raw_view (*at_)(const void*, std::size_t) = nullptr;
};

}  // namespace detail

/// The tensors of a grouped collective, as an argument: a braced list of views of any types, or a
/// contiguous range of `tensor_view<T>` or of `AnyView`. It refers to the list and must not be
/// kept.
template <class AnyView>
class basic_view_group {
 public:
  basic_view_group(std::initializer_list<AnyView> views) : basic_view_group(std::span(views)) {}

  template <class Range>
    requires std::convertible_to<detail::range_element_t<const Range>&, AnyView>
  basic_view_group(const Range& views)  // NOLINT(*-explicit-*)
      : list_(detail::view_list::of<detail::with_kernels::yes>(std::span(views).data(),
                                                               std::span(views).size())) {}

 private:
  friend const detail::view_list& list_of(const basic_view_group& group) { return group.list_; }

  detail::view_list list_;
};

using view_group = basic_view_group<any_view>;
using const_view_group = basic_view_group<any_const_view>;

}  // namespace hvcore
