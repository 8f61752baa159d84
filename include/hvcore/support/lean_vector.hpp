#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>

namespace hvcore::detail {

/// What every lean_vector shares, whatever its elements.
class vector_storage {
 public:
  vector_storage& operator=(vector_storage&&) = delete;

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }

 protected:
  vector_storage() = default;
  vector_storage(vector_storage&& other) noexcept { swap(other); }
  [[gnu::noinline]] ~vector_storage() { ::operator delete(data_); }

  [[gnu::noinline]] void swap(vector_storage& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  /// Moves the elements' bytes to where there is room for `count`.
  [[gnu::cold, gnu::noinline]] void grow(std::size_t count, std::size_t element_size) {
    const std::size_t capacity = count > 2 * capacity_ ? count : 2 * capacity_;
    void* const grown = ::operator new(capacity * element_size);
    if (size_ != 0) {
      std::memcpy(grown, data_, size_ * element_size);
    }
    ::operator delete(data_);
    data_ = grown;
    capacity_ = capacity;
  }

  void* data_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

/// The part of std::vector that hvcore needs inside. It exists for its users' build times: the
/// library holds some forty element types, and std::vector instantiates about seventy functions
/// for each of them in every file that includes it. Move-only.
template <class T>
class lean_vector : public vector_storage {
  static_assert(alignof(T) <= alignof(std::max_align_t));

  // NOLINTNEXTLINE(bugprone-sizeof-expression): elements may be pointers.
  static constexpr std::size_t element_size = sizeof(T);

 public:
  lean_vector() = default;
  explicit lean_vector(std::size_t size) { resize(size); }
  lean_vector(lean_vector&&) noexcept = default;

  lean_vector& operator=(lean_vector&& other) noexcept {
    clear();
    swap(other);
    return *this;
  }

  ~lean_vector() {
    if constexpr (!std::is_trivially_destructible_v<T>) {
      clear();
    }
  }

  // As with a span, a const vector has mutable elements: one overload each is half the work.
  [[nodiscard]] T* data() const { return static_cast<T*>(data_); }
  [[nodiscard]] T* begin() const { return static_cast<T*>(data_); }
  [[nodiscard]] T* end() const { return static_cast<T*>(data_) + size_; }
  [[nodiscard]] T& front() const { return *static_cast<T*>(data_); }
  [[nodiscard]] T& back() const { return static_cast<T*>(data_)[size_ - 1]; }
  T& operator[](std::size_t index) const { return static_cast<T*>(data_)[index]; }

  T& push_back(T value) {
    if (size_ == capacity_) {
      make_room(size_ + 1);
    }
    return *::new (static_cast<T*>(data_) + size_++) T(static_cast<T&&>(value));
  }

  void pop_back() { static_cast<T*>(data_)[--size_].~T(); }

  void clear() {
    if constexpr (std::is_trivially_destructible_v<T>) {
      size_ = 0;
    } else {
      while (size_ != 0) {
        pop_back();
      }
    }
  }

  /// New elements are value-initialised.
  void resize(std::size_t size) {
    if (size != size_) {
      change_size(size);
    }
  }

  [[gnu::noinline]] void assign(std::size_t size, T value) {
    for (clear(); size_ < size;) {
      push_back(value);
    }
  }

  /// `values` must not lie in this vector.
  void append(const T* values, std::size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (count != 0) {
      reserve(size_ + count);
      std::memcpy(end(), values, count * element_size);
      size_ += count;
    }
  }

  void reserve(std::size_t size) {
    if (size > capacity_) {
      make_room(size);
    }
  }

 private:
  [[gnu::cold]] void make_room(std::size_t size) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      grow(size, element_size);
    } else {
      lean_vector grown;
      grown.grow(size > 2 * capacity_ ? size : 2 * capacity_, element_size);
      for (T* const to = grown.data(); grown.size_ < size_; ++grown.size_) {
        ::new (to + grown.size_) T(static_cast<T&&>(data()[grown.size_]));
      }
      swap(grown);
    }
  }

  [[gnu::noinline]] void change_size(std::size_t size) {
    if (size > capacity_) {
      make_room(size);
    }
    for (T* const first = static_cast<T*>(data_); size_ < size; ++size_) {
      ::new (first + size_) T();
    }
    while (size_ > size) {
      static_cast<T*>(data_)[--size_].~T();
    }
  }
};

}  // namespace hvcore::detail
