// Converts values to and from raw bytes. All ranks must have the same byte order and type sizes.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

#include <hvcore/error.hpp>

namespace hvcore {

using const_bytes = std::span<const std::byte>;
using mutable_bytes = std::span<std::byte>;

namespace detail {

template <class T>
T load_unaligned(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store_unaligned(std::byte* to, const T& value) {
  std::memcpy(to, &value, sizeof(T));
}

/// This is memcpy, except that it accepts null pointers with size 0 and skips a copy onto itself.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t size) {
  if (size != 0 && to != from) {
    std::memcpy(to, from, size);
  }
}

template <class T>
const_bytes bytes_of(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const std::byte*>(&value), sizeof(T)};
}

template <class T>
const_bytes bytes_of(const T* values, std::size_t count) {
  return {reinterpret_cast<const std::byte*>(values), count * sizeof(T)};
}

/// Returns at most `most` elements of `all`, from index `first` on. It is empty past the end.
template <class T>
std::span<T> window(std::span<T> all, std::size_t first, std::size_t most) {
  if (first >= all.size()) {
    return {};
  }
  return all.subspan(first, most < all.size() - first ? most : all.size() - first);
}

constexpr std::size_t divide_up(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return divide_up(value, multiple) * multiple;
}

inline const_bytes bytes_in(std::string_view record) {
  return {reinterpret_cast<const std::byte*>(record.data()), record.size()};
}

inline std::string_view text_in(const_bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace detail
}  // namespace hvcore
