// Passes large strings of bytes between Python and C++ without copying them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace hvcore::python {

namespace nb = nanobind;

using byte_array = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline std::string_view text_of(const byte_array& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// A string that lives as long as this object, or any NumPy array that was made from it.
class shared_bytes {
 public:
  explicit shared_bytes(std::string bytes) {
    auto kept = std::make_unique<std::string>(std::move(bytes));
    owner_ = nb::capsule(kept.get(),
                         [](void* doomed) noexcept { delete static_cast<std::string*>(doomed); });
    bytes_ = kept.release();
  }

  [[nodiscard]] std::string_view text() const { return *bytes_; }

  /// Returns a writable array of `part`, which must lie within text().
  [[nodiscard]] nb::object array_of(std::string_view part) const {
    char* const start = bytes_->data() + (part.data() - bytes_->data());
    return nb::cast(nb::ndarray<nb::numpy, std::uint8_t>(start, {part.size()}, owner_));
  }

 private:
  nb::object owner_;
  std::string* bytes_ = nullptr;
};

}  // namespace hvcore::python
