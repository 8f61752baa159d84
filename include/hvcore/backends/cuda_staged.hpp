// The backend that carries GPU tensors through host memory. A file that includes this must be
// compiled as CUDA.
#pragma once

#include <hvcore/detail/backends/cuda/cuda_backend.hpp>
#include <hvcore/detail/backends/cuda/staged_ops.hpp>
#include <hvcore/hvcore.hpp>

namespace hvcore {

/// Carries GPU tensors over any `Host` backend, by copying them through pinned host memory. It
/// needs neither NCCL nor peer access, and `Host` need not know about CUDA.
///
/// Construct it from nothing, from a CUDA device number, or from a `Host` and an optional device
/// number. Without a number, local rank r takes the visible GPU `r % count`.
template <backend Host>
using cuda_staged_backend = detail::cuda::cuda_backend<Host, detail::cuda::staged_ops>;

}  // namespace hvcore
