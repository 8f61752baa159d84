// The backend that carries GPU tensors within one host, without NCCL. A file that includes this
// must be compiled as CUDA.
#pragma once

#include <hvcore/detail/backends/cuda/cuda_backend.hpp>
#include <hvcore/detail/backends/cuda/ipc_ops.hpp>
#include <hvcore/hvcore.hpp>

namespace hvcore {

/// Carries GPU tensors between the processes of one host, which map each other's GPU memory through
/// CUDA IPC. Ranks may share a GPU, and different GPUs need peer access. Ranks cannot be threads of
/// one process. Each element is reduced in rank order, so results are the same from run to run.
///
/// Construct it from nothing, from a CUDA device number, or from a shm_backend and an optional
/// device number. Without a number, local rank r takes the visible GPU `r % count`.
using cuda_ipc_backend = detail::cuda::cuda_backend<shm_backend, detail::cuda::ipc_ops>;

}  // namespace hvcore
