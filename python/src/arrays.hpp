// Python's tensors as hvcore's, and back.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/hvcore.hpp>

namespace hvcore::python {

namespace nb = nanobind;

/// Holds the producer's memory for as long as it lives.
using array = nb::ndarray<nb::ro>;

struct type_name {
  element_type type;
  nb::dlpack::dtype dlpack;
};

inline const std::array<type_name, 13> type_names{{
    {element_type::float32, nb::dtype<float>()},
    {element_type::float64, nb::dtype<double>()},
    {element_type::float16, {static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float), 16, 1}},
    {element_type::bfloat16, {static_cast<std::uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1}},
    {element_type::int8, nb::dtype<std::int8_t>()},
    {element_type::int16, nb::dtype<std::int16_t>()},
    {element_type::int32, nb::dtype<std::int32_t>()},
    {element_type::int64, nb::dtype<std::int64_t>()},
    {element_type::uint8, nb::dtype<std::uint8_t>()},
    {element_type::uint16, nb::dtype<std::uint16_t>()},
    {element_type::uint32, nb::dtype<std::uint32_t>()},
    {element_type::uint64, nb::dtype<std::uint64_t>()},
    {element_type::boolean, nb::dtype<bool>()},
}};

[[noreturn]] inline void refuse(nb::handle tensor, const char* wanted) {
  const nb::object dtype = nb::getattr(tensor, "dtype", nb::none());
  const nb::str given = dtype.is_none() ? nb::inst_name(tensor)
                                        : nb::str("{} of {}").format(nb::inst_name(tensor), dtype);
  throw usage_error(std::string("expected ") + wanted + ", not this " + given.c_str());
}

/// The tensors of one call.
class borrowed_tensors {
 public:
  any_view input(nb::handle tensor) { return borrow<array>(tensor, "an array or DLPack tensor"); }

  any_view output(nb::handle tensor) {
    return borrow<nb::ndarray<>>(tensor, "a writable array or DLPack tensor");
  }

  std::vector<any_view> each(const nb::list& tensors,
                             any_view (borrowed_tensors::*as)(nb::handle)) {
    std::vector<any_view> views;
    views.reserve(tensors.size());
    for (const nb::handle tensor : tensors) {
      views.push_back((this->*as)(tensor));
    }
    return views;
  }

 private:
  template <class Array>
  any_view borrow(nb::handle tensor, const char* wanted) {
    Array taken;
    if (tensor.is_none() || !nb::try_cast(tensor, taken, false)) {
      refuse(tensor, wanted);
    }
    const array& held = held_.emplace_back(taken);
    const auto* const name = std::ranges::find(type_names, held.dtype(), &type_name::dlpack);
    if (name == type_names.end()) {
      refuse(tensor, "elements that are bool, integers, or floats of 16 to 64 bits");
    }
    const int device = held.device_type();
    const bool on_gpu =
        device == nb::device::cuda::value || device == nb::device::cuda_managed::value;
    if (!on_gpu && device != nb::device::cpu::value && device != nb::device::cuda_host::value) {
      refuse(tensor, "a tensor on the CPU or on a CUDA device");
    }
    // NOLINTNEXTLINE(*-const-cast): an input is only read.
    return {const_cast<void*>(held.data()), name->type,
            shape(std::span(held.shape_ptr(), held.ndim())),
            stride_list(std::span(held.stride_ptr(), held.ndim())), on_gpu};
  }

  std::vector<array> held_;
};

/// An object that owns `values`, and offers them through DLPack and the buffer protocol.
inline nb::object exported(any_tensor values, int gpu) {
  auto kept = std::make_unique<any_tensor>(std::move(values));
  const nb::capsule owner(kept.get(),
                          [](void* doomed) noexcept { delete static_cast<any_tensor*>(doomed); });
  any_tensor& result = *kept.release();
  const auto* const name = std::ranges::find(type_names, result.element().type, &type_name::type);
  const int device = result.on_device() ? nb::device::cuda::value : nb::device::cpu::value;
  return nb::cast(nb::ndarray<nb::array_api>(result.data(), result.extents().size(),
                                             result.extents().begin(), owner, nullptr, name->dlpack,
                                             device, result.on_device() ? gpu : 0));
}

}  // namespace hvcore::python
