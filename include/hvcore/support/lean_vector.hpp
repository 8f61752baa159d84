#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <type_traits>

namespace hvcore::detail {

/// Moves `used` bytes into new memory of `size` bytes. One copy serves every element type.
[[gnu::cold, gnu::noinline]] inline void* regrow(void* old, std::size_t used, std::size_t size) {
  void* const grown = ::operator new(size);
  if (used != 0) {
    std::memcpy(grown, old, used);
  }
  ::operator delete(old);
  return grown;
}

/// The part of std::vector that hvcore needs inside. It exists for its users' build times: the
/// library holds some forty element types, and std::vector instantiates about seventy functions
/// for each of them in every file that includes it. Move-only.
template <class T>
class lean_vector {
  static_assert(alignof(T) <= alignof(std::max_align_t));

 public:
  lean_vector() = default;
  explicit lean_vector(std::size_t size) { resize(size); }

  lean_vector(lean_vector&& other) noexcept
      : data_(other.data_), size_(other.size_), capacity_(other.capacity_) {
    other.data_ = nullptr;
    other.size_ = other.capacity_ = 0;
  }

  lean_vector& operator=(lean_vector&& other) noexcept {
    if (this != &other) {
      this->~lean_vector();
      new (this) lean_vector(static_cast<lean_vector&&>(other));
    }
    return *this;
  }

  ~lean_vector() {
    if constexpr (!std::is_trivially_destructible_v<T>) {
      clear();
    }
    ::operator delete(data_);
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }

  // As with a span, a const vector has mutable elements: one overload each is half the work.
  [[nodiscard]] T* data() const { return data_; }
  [[nodiscard]] T* begin() const { return data_; }
  [[nodiscard]] T* end() const { return data_ + size_; }
  [[nodiscard]] T& front() const { return data_[0]; }
  [[nodiscard]] T& back() const { return data_[size_ - 1]; }
  T& operator[](std::size_t index) const { return data_[index]; }

  T& push_back(T value) {
    reserve(size_ + 1);
    return *new (data_ + size_++) T(static_cast<T&&>(value));
  }

  void pop_back() { data_[--size_].~T(); }

  void clear() {
    if constexpr (std::is_trivially_destructible_v<T>) {
      size_ = 0;
    }
    while (size_ != 0) {
      data_[--size_].~T();
    }
  }

  /// New elements are value-initialised.
  void resize(std::size_t size) {
    reserve(size);
    for (; size_ < size; ++size_) {
      new (data_ + size_) T();
    }
    while (size_ > size) {
      data_[--size_].~T();
    }
  }

  void assign(std::size_t size, T value) {
    for (clear(), reserve(size); size_ < size; ++size_) {
      new (data_ + size_) T(value);
    }
  }

  /// `values` must not lie in this vector.
  void append(const T* values, std::size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (count != 0) {
      reserve(size_ + count);
      std::memcpy(data_ + size_, values, count * sizeof(T));
      size_ += count;
    }
  }

  void reserve(std::size_t size) {
    if (size <= capacity_) [[likely]] {
      return;
    }
    const std::size_t capacity = size > 2 * capacity_ ? size : 2 * capacity_;
    // NOLINTBEGIN(bugprone-sizeof-expression): elements may be pointers.
    if constexpr (std::is_trivially_copyable_v<T>) {
      data_ = static_cast<T*>(regrow(data_, size_ * sizeof(T), capacity * sizeof(T)));
    } else {
      relocate(static_cast<T*>(::operator new(capacity * sizeof(T))));
    }
    // NOLINTEND(bugprone-sizeof-expression)
    capacity_ = capacity;
  }

 private:
  [[gnu::cold]] void relocate(T* grown) noexcept {
    for (std::size_t index = 0; index < size_; ++index) {
      new (grown + index) T(static_cast<T&&>(data_[index]));
      data_[index].~T();
    }
    ::operator delete(data_);
    data_ = grown;
  }

  T* data_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace hvcore::detail
