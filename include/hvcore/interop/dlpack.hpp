// Tensors from and for any framework, through DLPack 0.6 or later.
#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/tensor.hpp>

namespace hvcore {
namespace detail::dlpack {

struct type_name {
  element_type type;
  std::uint8_t code;
  std::uint8_t bits;
};

inline constexpr std::uint8_t bool_code = 6;  // kDLBool, from version 0.8 on.

inline constexpr std::array<type_name, 13> types{{
    {element_type::int8, kDLInt, 8},
    {element_type::int16, kDLInt, 16},
    {element_type::int32, kDLInt, 32},
    {element_type::int64, kDLInt, 64},
    {element_type::uint8, kDLUInt, 8},
    {element_type::uint16, kDLUInt, 16},
    {element_type::uint32, kDLUInt, 32},
    {element_type::uint64, kDLUInt, 64},
    {element_type::float16, kDLFloat, 16},
    {element_type::bfloat16, kDLBfloat, 16},
    {element_type::float32, kDLFloat, 32},
    {element_type::float64, kDLFloat, 64},
    {element_type::boolean, bool_code, 8},
}};

inline element_type type_of(DLDataType given) {
  for (const type_name& each : types) {
    if (each.code == given.code && each.bits == given.bits && given.lanes == 1) {
      return each.type;
    }
  }
  constexpr std::array kinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  raise<usage_error>(
      {"the DLPack type ",
       given.code < kinds.size() ? text(kinds[given.code])
                                 : concat({"of code ", int{given.code}, " and width "}),
       int{given.bits}, given.lanes != 1 ? concat({" in ", int{given.lanes}, " lanes"}) : text(),
       " is not supported"});
}

inline DLDataType type_for(element_info element) {
  const auto* const found = std::ranges::find(types, element.type, &type_name::type);
  if (found == types.end()) {
    raise<usage_error>({"DLPack has no name for ", to_string(element)});
  }
  return {found->code, found->bits, 1};
}

inline bool is_on_gpu(DLDevice device) {
  const auto type = static_cast<int>(device.device_type);
  if (type != kDLCPU && type != kDLCUDAHost && type != kDLCUDA && type != kDLCUDAManaged) {
    raise<usage_error>({"the DLPack device type ", type, " is not supported; use the CPU or CUDA"});
  }
  return type == kDLCUDA || type == kDLCUDAManaged;
}

/// Owns what an exported tensor points to.
template <class Managed>
struct exported {
  Managed managed{};
  any_tensor values;
  std::vector<std::int64_t> extents;
  std::vector<std::int64_t> strides;
};

}  // namespace detail::dlpack

/// It refers to the producer's memory, and does not call the deleter. Throws usage_error for a type
/// or device that hvcore does not have.
inline any_view view_of(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim != 0 && tensor.shape == nullptr)) {
    detail::raise<usage_error>({"a DLPack tensor of ", tensor.ndim, " dimensions has no shape"});
  }
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  auto* const base = static_cast<std::byte*>(tensor.data);
  return {base != nullptr ? base + tensor.byte_offset : nullptr,
          detail::dlpack::type_of(tensor.dtype), shape(std::span(tensor.shape, rank)),
          stride_list(std::span(tensor.strides, tensor.strides != nullptr ? rank : 0)),
          detail::dlpack::is_on_gpu(tensor.device)};
}

inline any_view view_of(const DLManagedTensor& tensor) {
  return view_of(tensor.dl_tensor);
}

#if defined(DLPACK_MAJOR_VERSION)

/// Also for a tensor that is read-only.
inline any_const_view const_view_of(const DLManagedTensorVersioned& tensor) {
  if (tensor.version.major != DLPACK_MAJOR_VERSION) {
    detail::raise<usage_error>({"the tensor is of DLPack ", tensor.version.major, ".",
                                tensor.version.minor, ", but the program was built with DLPack ",
                                DLPACK_MAJOR_VERSION});
  }
  return view_of(tensor.dl_tensor);
}

inline any_view view_of(const DLManagedTensorVersioned& tensor) {
  static_cast<void>(const_view_of(tensor));
  if ((tensor.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0) {
    detail::raise<usage_error>(
        {"the DLPack tensor is read-only; const_view_of() takes it as an input"});
  }
  return view_of(tensor.dl_tensor);
}

#endif

/// Hands a result over, as a DLManagedTensor or a DLManagedTensorVersioned. The receiver calls its
/// deleter. `gpu` is the communicator's device(), for a tensor that lies there.
template <class Managed>
[[nodiscard]] Managed* to_dlpack(any_tensor&& values, int gpu = 0) {
  using owner = detail::dlpack::exported<Managed>;
  auto made = std::make_unique<owner>();
  const detail::layout where(values.extents(), values.element().size);
  for (std::size_t dimension = 0; dimension < values.extents().size(); ++dimension) {
    made->extents.push_back(static_cast<std::int64_t>(values.extents()[dimension]));
    made->strides.push_back(where.stride(dimension));
  }
  DLTensor& tensor = made->managed.dl_tensor;
  tensor.data = values.size() != 0 ? values.data() : nullptr;
  tensor.device = values.on_device() ? DLDevice{kDLCUDA, gpu} : DLDevice{kDLCPU, 0};
  tensor.ndim = static_cast<int>(made->extents.size());
  tensor.dtype = detail::dlpack::type_for(values.element());
  tensor.shape = made->extents.data();
  tensor.strides = made->strides.data();
#if defined(DLPACK_MAJOR_VERSION)
  if constexpr (std::same_as<Managed, DLManagedTensorVersioned>) {
    made->managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  }
#endif
  made->values = std::move(values);
  made->managed.manager_ctx = made.get();
  made->managed.deleter = [](Managed* self) { delete static_cast<owner*>(self->manager_ctx); };
  return &made.release()->managed;
}

}  // namespace hvcore
