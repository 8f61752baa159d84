// Where a tensor's memory is. Naming the GPU's needs no CUDA header; using it needs a GPU backend.
#pragma once

#include <concepts>

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's own name.

namespace hvcore {

/// Memory that the CPU can address.
struct host_space {};

/// Memory of the communicator's GPU.
struct cuda_space {};

/// Either of those, as an any_view or any_tensor says at run time.
struct any_space {};

/// The same type as cudaStream_t. Null is the legacy default stream, whatever a file's compiler
/// options; it also orders every per-thread default stream.
using cuda_stream = CUstream_st*;

namespace detail {

template <class Space>
inline constexpr bool is_device_space = std::same_as<Space, cuda_space>;

constexpr const char* space_name(bool on_device) {
  return on_device ? "GPU memory" : "host memory";
}

}  // namespace detail
}  // namespace hvcore
