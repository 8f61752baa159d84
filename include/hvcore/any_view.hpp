// Views whose element type and space are known at run time, so that one group can mix types.
#pragma once

#include <concepts>
#include <cstddef>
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

}  // namespace detail

/// Any tensor_view converts to this. `Void` is `void`, or `const void` for a view that only reads.
template <class Void>
class basic_any_view {
 public:
  basic_any_view() = default;

  template <class T, class Space>
    requires std::convertible_to<T*, Void*>
  basic_any_view(const tensor_view<T, Space>& view)  // NOLINT(*-explicit-*)
      : basic_any_view(detail::erase_type<detail::with_kernels::yes>(view)) {}

  template <std::same_as<void> Mutable>
    requires std::is_const_v<Void>
  basic_any_view(const basic_any_view<Mutable>& view)  // NOLINT(*-explicit-*)
      : basic_any_view(raw_view_of(view)) {}

  [[nodiscard]] Void* data() const { return data_; }
  [[nodiscard]] element_info element() const { return element_; }
  [[nodiscard]] bool on_device() const { return on_device_; }
  [[nodiscard]] const shape& extents() const { return layout_.extents(); }
  [[nodiscard]] std::size_t size() const { return layout_.count(); }

 private:
  explicit basic_any_view(const detail::raw_view& raw)
      : data_(raw.data),
        element_(raw.element),
        kernels_(raw.kernels),
        layout_(*raw.where),
        on_device_(raw.on_device) {}

  friend detail::raw_view raw_view_of(const basic_any_view& view) {
    return {view.data_, view.element_, view.kernels_, &view.layout_, view.on_device_};
  }

  std::byte* data_ = nullptr;
  element_info element_{};
  const detail::kernel_set* kernels_ = nullptr;
  detail::layout layout_;
  bool on_device_ = false;
};

using any_view = basic_any_view<void>;
using any_const_view = basic_any_view<const void>;

namespace detail {

template <with_kernels, class Void>
raw_view erase_type(const basic_any_view<Void>& view) {
  return raw_view_of(view);
}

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
