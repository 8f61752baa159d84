// Memory spaces, which say where a tensor's elements are. Naming GPU memory or a stream needs no
// CUDA header, but a collective on GPU memory needs a GPU backend.
#pragma once

#include <concepts>

#include <hvcore/detail/support/build_mode.hpp>

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's own name.

namespace hvcore {

/// The space of memory that the CPU can address.
struct host_space {};

/// The space of memory on the communicator's GPU.
struct cuda_space {};

/// The space of an any_view or any_tensor, whose on_device() says at run time where its memory is.
struct any_space {};

/// The same type as cudaStream_t. Null means the legacy default stream, whatever the compiler
/// options of the calling file. That stream also synchronises with every per-thread default stream.
using cuda_stream = CUstream_st*;

namespace detail {

template <class Space>
inline constexpr bool is_device_space = std::same_as<Space, cuda_space>;

constexpr const char* space_name(bool on_device) {
  return on_device ? "GPU memory" : "host memory";
}

}  // namespace detail
}  // namespace hvcore
