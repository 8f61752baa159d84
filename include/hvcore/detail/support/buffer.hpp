// Raw memory that starts on a cache line.
#pragma once

#include <cstddef>
#include <new>
#include <utility>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

inline constexpr std::size_t cache_line = 64;

/// Uninitialised memory that starts on a cache line.
class aligned_memory {
 public:
  aligned_memory() = default;

  explicit aligned_memory(std::size_t size)
      : data_(static_cast<std::byte*>(::operator new(size, std::align_val_t{cache_line}))) {}

  aligned_memory(aligned_memory&& other) noexcept : data_(std::exchange(other.data_, nullptr)) {}

  aligned_memory& operator=(aligned_memory other) noexcept {
    std::swap(data_, other.data_);
    return *this;
  }

  ~aligned_memory() { ::operator delete(data_, std::align_val_t{cache_line}); }

  [[nodiscard]] std::byte* get() const { return data_; }

 private:
  std::byte* data_ = nullptr;
};

/// Working memory that grows on demand and is then kept, so that a steady state allocates nothing.
class scratch_buffer {
 public:
  /// Returns at least `size` bytes. Growing discards the contents.
  [[gnu::noinline]] std::byte* reserve(std::size_t size) {
    if (size > capacity_ || memory_.get() == nullptr) {
      release_beyond(0);
      memory_ = aligned_memory(size);
      capacity_ = size;
    }
    return memory_.get();
  }

  /// Frees the memory if there is more of it than `size`.
  void release_beyond(std::size_t size) {
    if (capacity_ > size) {
      memory_ = {};
      capacity_ = 0;
    }
  }

 private:
  aligned_memory memory_;
  std::size_t capacity_ = 0;
};

}  // namespace hvcore::detail
