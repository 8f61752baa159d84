#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace hvcore::detail {

inline constexpr std::size_t cache_line = 64;

struct aligned_delete {
  void operator()(std::byte* memory) const {
    ::operator delete(memory, std::align_val_t{cache_line});
  }
};

using aligned_memory = std::unique_ptr<std::byte, aligned_delete>;

/// Uninitialised memory that starts on a cache line.
inline aligned_memory allocate_aligned(std::size_t size) {
  void* memory = ::operator new(size, std::align_val_t{cache_line});
  return aligned_memory(static_cast<std::byte*>(memory));
}

/// Working memory that grows on demand and is then kept, so that a steady state allocates nothing.
class scratch_buffer {
 public:
  /// At least `size` bytes. Growing discards the contents.
  std::byte* reserve(std::size_t size) {
    if (size > capacity_ || !memory_) {
      release_beyond(0);
      memory_ = allocate_aligned(size);
      capacity_ = size;
    }
    return memory_.get();
  }

  /// Frees the memory if there is more of it than `size`.
  void release_beyond(std::size_t size) {
    if (capacity_ > size) {
      memory_.reset();
      capacity_ = 0;
    }
  }

 private:
  aligned_memory memory_;
  std::size_t capacity_ = 0;
};

}  // namespace hvcore::detail
