#pragma once

#include <hvcore/backends/gpu/cuda_backend.hpp>
#include <hvcore/backends/gpu/nccl_link.hpp>
#include <hvcore/hvcore.hpp>

namespace hvcore {

/// GPU tensors over NCCL, with a GPU for each rank. `Control` negotiates, and carries host tensors.
/// Construct it from nothing, from a device number, or from a `Control` and an optional number.
template <backend Control = shm_backend>
using nccl_backend = detail::cuda::cuda_backend<Control, detail::cuda::nccl_link>;

}  // namespace hvcore
