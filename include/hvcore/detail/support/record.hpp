// A record is a string of values and texts that one rank writes and another reads in the same
// order. Records carry set-up data and explanations, and never the data of a steady step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <hvcore/detail/support/bytes.hpp>
#include <hvcore/error.hpp>

namespace hvcore::detail {

/// Appends the bytes of `value`.
template <class T>
void write_value(std::string& record, const T& value) {
  append(record, {text_in(bytes_of(value))});
}

/// Appends the length of `field`, and then its characters.
[[gnu::noinline]] inline void write_text(std::string& record, std::string_view field) {
  write_value(record, std::uint64_t{field.size()});
  append(record, {field});
}

/// Reads a record from its start. It refers to the record, and throws backend_error at an attempt
/// to read past the end.
class record_reader {
 public:
  record_reader() = default;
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

/// Serializes a failure for read_failure(), with at most `longest` bytes of its message.
[[gnu::noinline]] inline std::string failure_record(const failure& cause, std::size_t longest) {
  std::string record;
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

}  // namespace hvcore::detail
