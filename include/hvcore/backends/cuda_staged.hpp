#pragma once

#include <hvcore/backends/gpu/cuda_backend.hpp>
#include <hvcore/backends/gpu/staged_link.hpp>
#include <hvcore/hvcore.hpp>

namespace hvcore {

/// GPU tensors over any host backend, through pinned memory. Construct it from nothing, from a
/// device number, or from a `Host` and an optional number.
template <backend Host>
using cuda_staged_backend = detail::cuda::cuda_backend<Host, detail::cuda::staged_link>;

}  // namespace hvcore
