#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace hvcore::detail::libtorch {

/// Remembers a gradient of which a copy is being reduced, since a change to it would be lost.
class sent_gradient {
 public:
  explicit sent_gradient(torch::Tensor gradient)
      : gradient_(std::move(gradient)), version_(gradient_._version()), start_(start()) {}

  [[nodiscard]] bool is_still(const torch::Tensor& present) const {
    return present.is_same(gradient_) && gradient_._version() == version_ && start() == start_;
  }

 private:
  /// LibTorch's own clipping goes through data(), which leaves the version alone.
  [[nodiscard]] std::string_view start() const {
    if (!gradient_.has_storage() || !gradient_.is_cpu() ||
        !gradient_.is_non_overlapping_and_dense()) {
      return {};
    }
    return {static_cast<const char*>(gradient_.const_data_ptr()),
            std::min<std::size_t>(gradient_.nbytes(), 256)};
  }

  torch::Tensor gradient_;
  std::int64_t version_;
  std::string start_;
};

}  // namespace hvcore::detail::libtorch
