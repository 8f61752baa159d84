// Values to and from raw bytes. Every rank has the same byte order and type sizes.
#pragma once

#include <cstddef>
#include <cstdint>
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

/// memcpy that accepts null with no bytes, and skips a copy onto itself.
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

/// The part of `all` from `first` on, at most `most` long; empty past the end.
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

/// Appends a value to a record that record_reader takes apart.
template <class T>
void write_value(text& record, const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  record += std::string_view(reinterpret_cast<const char*>(&value), sizeof(T));
}

[[gnu::noinline]] inline void write_text(text& record, std::string_view field) {
  write_value(record, std::uint64_t{field.size()});
  record += field;
}

inline const_bytes bytes_in(std::string_view record) {
  return {reinterpret_cast<const std::byte*>(record.data()), record.size()};
}

inline std::string_view text_in(const_bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class record_reader {
 public:
  explicit record_reader(std::string_view record) : rest_(record) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }

  template <class T>
  T read_value() {
    return load_unaligned<T>(reinterpret_cast<const std::byte*>(take(sizeof(T)).data()));
  }

  [[gnu::noinline]] std::string_view read_text() { return take(read_value<std::uint64_t>()); }

 private:
  [[gnu::noinline]] std::string_view take(std::size_t size) {
    if (size > rest_.size()) {
      raise<backend_error>({"a record from another rank is cut short"});
    }
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

/// Keeps at most `longest` bytes of the message.
[[gnu::noinline]] inline text failure_record(const failure& cause, std::size_t longest) {
  text record;
  write_value(record, cause.kind);
  write_value(record, cause.rank);
  write_text(record, std::string_view(cause.what).substr(0, longest));
  return record;
}

[[gnu::noinline]] inline failure read_failure(record_reader& record) {
  const auto kind = record.read_value<failure::category>();
  const int rank = record.read_value<int>();
  return make_failure(kind, rank, {record.read_text()});
}

}  // namespace detail
}  // namespace hvcore
