#pragma once

#include <hvcore/backends/gpu/cuda_backend.hpp>
#include <hvcore/backends/gpu/ipc_link.hpp>
#include <hvcore/hvcore.hpp>

namespace hvcore {

/// GPU tensors between processes on one host, which may share a GPU. Results are the same from run
/// to run. Construct it from nothing, from a device number, or from a shm_backend and an optional
/// number.
using cuda_ipc_backend = detail::cuda::cuda_backend<shm_backend, detail::cuda::ipc_link>;

}  // namespace hvcore
