// Owning tensors: the results of collectives whose size is known only once the ranks have met.
#pragma once

#include <cstddef>
#include <utility>

#include <hvcore/element.hpp>
#include <hvcore/error.hpp>
#include <hvcore/support/buffer.hpp>
#include <hvcore/tensor_view.hpp>

namespace hvcore {

/// Contiguous host memory whose element type is known at run time. Move-only.
class any_tensor {
 public:
  any_tensor() = default;

  /// The elements are uninitialised.
  any_tensor(element_info element, const shape& extents)
      : element_(element),
        layout_(extents, element.size),
        memory_(layout_.count() * element.size) {}

  any_tensor(any_tensor&& other) noexcept { *this = std::move(other); }

  any_tensor& operator=(any_tensor&& other) noexcept {
    element_ = other.element_;
    layout_ = std::exchange(other.layout_, {});
    memory_ = std::move(other.memory_);
    return *this;
  }

  [[nodiscard]] element_info element() const { return element_; }
  [[nodiscard]] const shape& extents() const { return layout_.extents(); }
  [[nodiscard]] std::size_t size() const { return layout_.count(); }
  [[nodiscard]] void* data() { return memory_.get(); }
  [[nodiscard]] const void* data() const { return memory_.get(); }

  /// Throws usage_error unless the elements are `T`s.
  template <class T>
  [[nodiscard]] tensor_view<T> view() & {
    check_holds(element_of<T>);
    return {static_cast<T*>(data()), extents()};
  }

  template <class T>
  [[nodiscard]] tensor_view<const T> view() const& {
    check_holds(element_of<T>);
    return {static_cast<const T*>(data()), extents()};
  }

 private:
  void check_holds(element_info wanted) const {
    if (wanted != element_) {
      detail::raise<usage_error>(
          {"the tensor holds ", to_string(element_), ", not ", to_string(wanted)});
    }
  }

  element_info element_;
  detail::layout layout_;
  detail::aligned_memory memory_;
};

/// Contiguous host memory with extents; a range of its elements in row-major order. Move-only.
template <class T>
class tensor {
  static_assert(alignof(T) <= detail::cache_line,
                "hvcore: elements are aligned to 64 bytes at most");

 public:
  using value_type = T;

  tensor() = default;

  /// The elements are uninitialised.
  explicit tensor(const shape& extents) : storage_(element_of<T>, extents) {}

  [[nodiscard]] const shape& extents() const { return storage_.extents(); }
  [[nodiscard]] std::size_t extent(std::size_t dimension) const { return extents()[dimension]; }
  [[nodiscard]] std::size_t size() const { return storage_.size(); }
  [[nodiscard]] bool empty() const { return size() == 0; }

  [[nodiscard]] T* data() { return static_cast<T*>(storage_.data()); }
  [[nodiscard]] const T* data() const { return static_cast<const T*>(storage_.data()); }
  [[nodiscard]] T* begin() { return data(); }
  [[nodiscard]] const T* begin() const { return data(); }
  [[nodiscard]] T* end() { return data() + size(); }
  [[nodiscard]] const T* end() const { return data() + size(); }
  T& operator[](std::size_t index) { return data()[index]; }
  const T& operator[](std::size_t index) const { return data()[index]; }

  [[nodiscard]] tensor_view<T> view() & { return {data(), extents()}; }
  [[nodiscard]] tensor_view<const T> view() const& { return {data(), extents()}; }

 private:
  any_tensor storage_;
};

}  // namespace hvcore
