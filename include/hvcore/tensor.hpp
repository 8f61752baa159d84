// Owning tensors: the results of collectives whose size is known only once the ranks have met.
#pragma once

#include <concepts>
#include <cstddef>
#include <utility>

#include <hvcore/any_view.hpp>
#include <hvcore/element.hpp>
#include <hvcore/error.hpp>
#include <hvcore/support/buffer.hpp>
#include <hvcore/support/owned.hpp>
#include <hvcore/tensor_view.hpp>

namespace hvcore {
namespace detail {

/// GPU memory that is freed in the order of a stream.
class device_memory {
 public:
  device_memory() = default;
  device_memory(const device_memory&) = delete;
  device_memory& operator=(const device_memory&) = delete;
  virtual ~device_memory() = default;

  [[nodiscard]] virtual std::byte* get() const = 0;
  virtual void free_on(cuda_stream stream) = 0;
};

}  // namespace detail

template <class T, class Space = host_space>
class tensor;

/// Contiguous memory whose element type and space are known at run time. Move-only.
template <>
class tensor<void, any_space> {
 public:
  tensor() = default;

  /// Uninitialised elements in host memory.
  tensor(element_info element, const shape& extents)
      : element_(element),
        layout_(extents, element.size),
        host_memory_(layout_.count() * element.size) {}

  /// For communicators.
  tensor(element_info element, const shape& extents, detail::owned<detail::device_memory> memory)
      : element_(element), layout_(extents, element.size), device_memory_(std::move(memory)) {}

  tensor(tensor&& other) noexcept { *this = std::move(other); }

  tensor& operator=(tensor&& other) noexcept {
    element_ = other.element_;
    layout_ = std::exchange(other.layout_, {});
    host_memory_ = std::move(other.host_memory_);
    device_memory_ = std::move(other.device_memory_);
    return *this;
  }

  [[nodiscard]] element_info element() const { return element_; }
  [[nodiscard]] bool on_device() const { return static_cast<bool>(device_memory_); }
  [[nodiscard]] const shape& extents() const { return layout_.extents(); }
  [[nodiscard]] std::size_t size() const { return layout_.count(); }
  [[nodiscard]] void* data() { return memory(); }
  [[nodiscard]] const void* data() const { return memory(); }

  /// Throws usage_error unless the elements are `T`s in `Space`.
  template <class T, class Space = host_space>
  [[nodiscard]] tensor_view<T, Space> view() & {
    detail::check_holds<T, Space>(element_, on_device());
    return {static_cast<T*>(data()), extents()};
  }

  template <class T, class Space = host_space>
  [[nodiscard]] tensor_view<const T, Space> view() const& {
    detail::check_holds<T, Space>(element_, on_device());
    return {static_cast<const T*>(data()), extents()};
  }

  /// GPU memory is freed behind the work that `stream` holds when the tensor is destroyed. The
  /// stream must outlive the tensor.
  void free_on(cuda_stream stream) {
    if (device_memory_) {
      device_memory_->free_on(stream);
    }
  }

 private:
  friend const detail::layout& layout_of(const tensor& whole) { return whole.layout_; }

  [[nodiscard]] std::byte* memory() const {
    return device_memory_ ? device_memory_->get() : host_memory_.get();
  }

  element_info element_;
  detail::layout layout_;
  detail::aligned_memory host_memory_;
  detail::owned<detail::device_memory> device_memory_;
};

using any_tensor = tensor<void, any_space>;

/// Contiguous memory with extents. In host_space, a range of its elements in row-major order.
/// Move-only.
template <class T, class Space>
class tensor {
  static_assert(alignof(T) <= detail::cache_line,
                "hvcore: elements are aligned to 64 bytes at most");
  static constexpr bool on_host = std::same_as<Space, host_space>;

 public:
  using value_type = T;

  tensor() = default;

  /// The elements are uninitialised.
  explicit tensor(const shape& extents)
    requires on_host
      : storage_(element_of<T>, extents) {}

  /// Throws usage_error unless the elements are `T`s in `Space`.
  explicit tensor(any_tensor&& untyped) {
    static_cast<void>(untyped.view<T, Space>());
    storage_ = std::move(untyped);
  }

  [[nodiscard]] const shape& extents() const { return storage_.extents(); }
  [[nodiscard]] std::size_t extent(std::size_t dimension) const { return extents()[dimension]; }
  [[nodiscard]] std::size_t size() const { return storage_.size(); }
  [[nodiscard]] bool empty() const { return size() == 0; }

  [[nodiscard]] T* data() { return static_cast<T*>(storage_.data()); }
  [[nodiscard]] const T* data() const { return static_cast<const T*>(storage_.data()); }
  [[nodiscard]] tensor_view<T, Space> view() & { return {data(), extents()}; }
  [[nodiscard]] tensor_view<const T, Space> view() const& { return {data(), extents()}; }

  /// See any_tensor::free_on().
  void free_on(cuda_stream stream) { storage_.free_on(stream); }

  // clang-format off
  [[nodiscard]] T* begin() requires on_host { return data(); }
  [[nodiscard]] const T* begin() const requires on_host { return data(); }
  [[nodiscard]] T* end() requires on_host { return data() + size(); }
  [[nodiscard]] const T* end() const requires on_host { return data() + size(); }
  T& operator[](std::size_t index) requires on_host { return data()[index]; }
  const T& operator[](std::size_t index) const requires on_host { return data()[index]; }
  // clang-format on

 private:
  any_tensor storage_;
};

}  // namespace hvcore
