// Detects that the application has changed a gradient while a copy of it is being reduced. The
// reduced gradient would silently overwrite such a change.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail::libtorch {

/// Remembers a gradient's identity, version counter and first bytes.
class sent_gradient {
 public:
  explicit sent_gradient(torch::Tensor gradient)
      : gradient_(std::move(gradient)),
        version_(gradient_._version()),
        first_bytes_(first_bytes()) {}

  /// Returns whether `current` is the remembered gradient, with no sign of a change.
  [[nodiscard]] bool is_unchanged(const torch::Tensor& current) const {
    return current.is_same(gradient_) && gradient_._version() == version_ &&
           first_bytes() == first_bytes_;
  }

 private:
  /// Returns the start of a dense gradient on the CPU. The version counter alone is not enough,
  /// because LibTorch's own clipping writes through data(), which does not advance it.
  [[nodiscard]] std::string_view first_bytes() const {
    if (!gradient_.has_storage() || !gradient_.is_cpu() ||
        !gradient_.is_non_overlapping_and_dense()) {
      return {};
    }
    return {static_cast<const char*>(gradient_.const_data_ptr()),
            std::min<std::size_t>(gradient_.nbytes(), 256)};
  }

  torch::Tensor gradient_;
  std::int64_t version_;
  std::string first_bytes_;
};

}  // namespace hvcore::detail::libtorch
