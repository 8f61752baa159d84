// Memory in which an allreduce needs no copy.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <hvcore/any_view.hpp>
#include <hvcore/detail/support/buffer.hpp>
#include <hvcore/detail/support/bytes.hpp>
#include <hvcore/error.hpp>
#include <hvcore/fwd.hpp>

namespace hvcore {

/// Memory that a backend can reduce where it lies, from `communicator::make_fusion_buffer`. It
/// starts as zeros and may outlive its communicator. It is move-only, and not thread-safe.
///
/// A zero-copy allreduce needs the tensor at the same offset on every rank, so make the same
/// allocate() calls in the same order. Other tensors are copied, and their results are still right.
template <class Space>
class fusion_buffer {
 public:
  /// Every tensor starts on a multiple of this many bytes.
  static constexpr std::size_t alignment = detail::cache_line;

  fusion_buffer() = default;

  /// Only a communicator calls this. `memory` points to `capacity` bytes and keeps them alive.
  fusion_buffer(std::shared_ptr<std::byte> memory, std::size_t capacity)
      : memory_(std::move(memory)), capacity_(capacity) {}

  fusion_buffer(fusion_buffer&& other) noexcept { *this = std::move(other); }

  fusion_buffer& operator=(fusion_buffer&& other) noexcept {
    memory_ = std::move(other.memory_);
    capacity_ = std::exchange(other.capacity_, 0);
    used_ = std::exchange(other.used_, 0);
    return *this;
  }

  /// Returns the bytes that allocate<T>(extents) takes. Add these up to find a buffer's size.
  template <class T>
  static std::size_t bytes_for(const shape& extents) {
    return detail::round_up(detail::element_count(extents, sizeof(T)) * sizeof(T), alignment);
  }

  /// Returns the bytes that allocate_like(model) takes.
  static std::size_t bytes_for(const any_view& model) {
    return detail::round_up(model.size_bytes(), alignment);
  }

  /// Returns a view of the next unused part of the buffer. Throws usage_error if that is too small.
  template <class T>
  [[nodiscard]] tensor_view<T, Space> allocate(const shape& extents) {
    static_assert(alignof(T) <= alignment, "hvcore: elements are aligned to 64 bytes at most");
    return {reinterpret_cast<T*>(take(detail::element_count(extents, sizeof(T)) * sizeof(T))),
            extents};
  }

  /// Allocates a tensor with the element type and extents of `model`, which must be in this space.
  [[nodiscard]] any_view allocate_like(const any_view& model) {
    if (model.on_device() != detail::is_device_space<Space>) {
      detail::raise<usage_error>(
          {"the fusion buffer is not in ", detail::space_name(model.on_device())});
    }
    return model.rebind(take(model.size_bytes()), model.extents());
  }

  /// Makes allocate() start from the beginning again. The contents stay.
  void reset() { used_ = 0; }

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] std::size_t used() const { return used_; }

  /// Returns a shared owner of the memory, which keeps it alive after the buffer is gone.
  [[nodiscard]] std::shared_ptr<std::byte> memory() const { return memory_; }

 private:
  std::byte* take(std::size_t bytes) {
    if (bytes == 0) {
      return data();
    }
    const std::size_t first = detail::round_up(used_, alignment);
    if (first + bytes > capacity_) {
      detail::raise<usage_error>({"a tensor of ", bytes,
                                  " bytes does not fit in a fusion buffer of ", capacity_,
                                  " bytes, of which ", first, " are taken"});
    }
    used_ = first + bytes;
    return data() + first;
  }

  std::shared_ptr<std::byte> memory_;
  std::size_t capacity_ = 0;
  std::size_t used_ = 0;
};

}  // namespace hvcore
