#pragma once

#include <torch/types.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/tensor.hpp>

namespace hvcore {
namespace detail::libtorch {

using type_pair = std::pair<torch::ScalarType, element_type>;

inline constexpr std::array<type_pair, 13> types{{
    {torch::kInt8, element_type::int8},
    {torch::kInt16, element_type::int16},
    {torch::kInt32, element_type::int32},
    {torch::kInt64, element_type::int64},
    {torch::kUInt8, element_type::uint8},
    {torch::kUInt16, element_type::uint16},
    {torch::kUInt32, element_type::uint32},
    {torch::kUInt64, element_type::uint64},
    {torch::kFloat16, element_type::float16},
    {torch::kBFloat16, element_type::bfloat16},
    {torch::kFloat32, element_type::float32},
    {torch::kFloat64, element_type::float64},
    {torch::kBool, element_type::boolean},
}};

/// `what` names the tensor in errors.
inline any_view view_of(const torch::Tensor& tensor, std::string_view what) {
  const auto refuse_if = [&](bool is_wrong, const auto&... problem) {
    if (is_wrong) {
      raise<usage_error>({what, " ", c10::str(problem...), ", which hvcore does not support"});
    }
  };
  refuse_if(!tensor.defined(), "is undefined");
  refuse_if(tensor.is_nested(), "is nested");
  refuse_if(tensor.layout() != torch::kStrided, "has the layout ", tensor.layout());
  refuse_if(!tensor.is_cpu() && !tensor.is_cuda(), "is on the device ", tensor.device());
  const auto* const type = std::ranges::find(types, tensor.scalar_type(), &type_pair::first);
  refuse_if(type == types.end(), "has the dtype ", tensor.scalar_type());
  refuse_if(tensor.is_neg(), "has a pending negation");
  return {tensor.data_ptr(), type->second,
          shape(std::span(tensor.sizes().data(), tensor.sizes().size())),
          stride_list(std::span(tensor.strides().data(), tensor.strides().size())),
          tensor.is_cuda()};
}

}  // namespace detail::libtorch

/// Keep the tensor alive while the view is in use. Autograd does not see what is written through
/// it. Throws usage_error, naming a dtype, layout or device that hvcore does not have.
inline any_view view_of(const torch::Tensor& tensor) {
  return detail::libtorch::view_of(tensor, "the tensor");
}

/// Hands a result over without a copy. `gpu` is the communicator's device(), if it lies there.
inline torch::Tensor to_torch(any_tensor&& values, int gpu = 0) {
  namespace libtorch = detail::libtorch;
  const auto* const type =
      std::ranges::find(libtorch::types, values.element().type, &libtorch::type_pair::second);
  if (type == libtorch::types.end()) {
    detail::raise<usage_error>({"LibTorch has no dtype for ", to_string(values.element())});
  }
  const torch::Device device =
      values.on_device() ? torch::Device(torch::kCUDA, static_cast<torch::DeviceIndex>(gpu))
                         : torch::kCPU;
  const std::vector<std::int64_t> sizes(values.extents().begin(), values.extents().end());
  const auto owner = std::make_shared<any_tensor>(std::move(values));
  return torch::from_blob(
      owner->data(), sizes, [owner](void* /*data*/) {}, torch::dtype(type->first).device(device));
}

}  // namespace hvcore
