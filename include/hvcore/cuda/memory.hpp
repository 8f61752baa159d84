#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <hvcore/cuda/reaper.hpp>
#include <hvcore/cuda/runtime.hpp>
#include <hvcore/tensor.hpp>

namespace HVCORE_CUDA_NAMESPACE {

inline void check_allocation(cudaError_t code, std::size_t size) {
  if (code != cudaSuccess) {
    cudaGetLastError();
    raise<resource_error>({size, " bytes are needed for the GPU: ", cudaGetErrorString(code)});
  }
}

/// From the device's current pool, so neither allocating nor freeing waits for the GPU.
class pooled_memory final : public device_memory {
 public:
  /// Usable in the order of `stream`, and freed in it unless free_on() names another.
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

template <cudaError_t (*Free)(void*)>
struct freeing_aside {
  void operator()(std::byte* data) const {
    release_aside(device, [data] { Free(data); });
  }

  int device = current_device();
};

using plain_memory = std::unique_ptr<std::byte, freeing_aside<cudaFree>>;
using pinned_memory = std::unique_ptr<std::byte, freeing_aside<cudaFreeHost>>;

/// Zeros, ready for any stream. `idle` is a stream with nothing long in it.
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
