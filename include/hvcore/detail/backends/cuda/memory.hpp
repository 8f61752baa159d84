// Owners of GPU memory and of pinned host memory, whose destructors never wait long for the GPU.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <hvcore/detail/kernels/cuda/background_release.hpp>
#include <hvcore/detail/kernels/cuda/runtime.hpp>
#include <hvcore/tensor.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// Throws resource_error if an allocation of `size` bytes has failed.
inline void check_allocation(cudaError_t code, std::size_t size) {
  if (code != cudaSuccess) {
    cudaGetLastError();
    raise<resource_error>({size, " bytes are needed for the GPU: ", cudaGetErrorString(code)});
  }
}

/// Stream-ordered memory from the device's current pool. Neither allocating nor freeing it waits
/// for the GPU.
class pooled_memory final : public device_memory {
 public:
  /// Allocates in the order of `stream`. The memory is also freed in that order, unless free_on()
  /// names another stream.
  pooled_memory(std::size_t size, int device, shared_stream stream)
      : device_(device), origin_(std::move(stream)), last_user_(origin_.get()) {
    if (size != 0) {
      check_allocation(cudaMallocAsync(&data_, size, last_user_), size);
    }
  }

  ~pooled_memory() override {
    if (data_ != nullptr) {
      const device_scope scope(device_);
      cudaFreeAsync(data_, last_user_);
    }
  }

  [[nodiscard]] std::byte* get() const override { return static_cast<std::byte*>(data_); }
  void free_on(cuda_stream stream) override { last_user_ = explicit_stream(stream); }

 private:
  int device_;
  shared_stream origin_;
  cudaStream_t last_user_;
  void* data_ = nullptr;
};

/// A deleter that calls `Free` through release_in_background().
template <cudaError_t (*Free)(void*)>
struct background_deleter {
  void operator()(std::byte* data) const {
    release_in_background(device, [data] { Free(data); });
  }

  int device = current_device();
};

using plain_memory = std::unique_ptr<std::byte, background_deleter<cudaFree>>;
using pinned_memory = std::unique_ptr<std::byte, background_deleter<cudaFreeHost>>;

/// Returns cleared memory that any stream can use at once. It waits for the stream `idle`, which
/// should therefore hold no long work.
inline plain_memory allocate_zeros(std::size_t size, cudaStream_t idle) {
  void* data = nullptr;
  check_allocation(cudaMalloc(&data, size), size);
  plain_memory memory(static_cast<std::byte*>(data));
  check(cudaMemsetAsync(data, 0, size, idle), "clear GPU memory");
  check(cudaStreamSynchronize(idle), "clear GPU memory");
  return memory;
}

inline pinned_memory allocate_pinned(std::size_t size) {
  void* data = nullptr;
  check_allocation(cudaMallocHost(&data, size), size);
  return pinned_memory(static_cast<std::byte*>(data));
}

}  // namespace HVCORE_CUDA_NAMESPACE
