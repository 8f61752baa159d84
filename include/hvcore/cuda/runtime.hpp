// Errors and RAII for the CUDA runtime. Destructors ignore errors: the context may be broken, or
// the runtime already unloaded.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <string_view>
#include <type_traits>

#include <hvcore/cuda/namespace.hpp>
#include <hvcore/error.hpp>
#include <hvcore/space.hpp>

namespace HVCORE_CUDA_NAMESPACE {

static_assert(std::is_same_v<cuda_stream, cudaStream_t>);

template <class Error = backend_error>
void check(cudaError_t code, std::string_view attempt) {
  if (code != cudaSuccess) {
    cudaGetLastError();  // Or the application's next check would blame its own call.
    raise<Error>({"cannot ", attempt, ": ", cudaGetErrorString(code)});
  }
}

/// Whether the answer of a query is yes.
inline bool is_complete(cudaError_t answer) {
  if (answer == cudaErrorNotReady && cudaPeekAtLastError() == cudaErrorNotReady) {
    cudaGetLastError();
  }
  return answer == cudaSuccess;
}

/// Stream 0 would mean whatever the file that the linker picked was compiled to mean.
inline cudaStream_t explicit_stream(cuda_stream stream) {
  return stream != nullptr ? stream : cudaStreamLegacy;
}

/// Makes a device current, and then the caller's again. A failure shows in the next call.
/// Meanwhile the thread may query events even if the application is capturing a graph elsewhere.
class device_scope {
 public:
  explicit device_scope(int device) {
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    cudaGetDevice(&previous_);
    switched_ = previous_ != device;
    if (switched_) {
      cudaSetDevice(device);
    }
  }

  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;

  ~device_scope() {
    if (switched_) {
      cudaSetDevice(previous_);
    }
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }

 private:
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  int previous_ = 0;
  bool switched_;
};

inline int current_device() {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

struct releaser {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};

using unique_event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, releaser>;

/// Shared with the memory that is freed in its order.
using shared_stream = std::shared_ptr<std::remove_pointer_t<cudaStream_t>>;

inline unique_event make_event(unsigned flags = 0) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | flags), "create a CUDA event");
  return unique_event(event);
}

/// Of the highest priority, and not ordered with the default stream.
inline shared_stream make_stream() {
  int least = 0;
  int greatest = 0;
  cudaStream_t stream = nullptr;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "query stream priorities");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
        "create a CUDA stream");
  return {stream, releaser()};
}

inline void record(const unique_event& event, cudaStream_t stream) {
  check(cudaEventRecord(event.get(), stream), "record a CUDA event");
}

inline void wait_for(const unique_event& event, cudaStream_t stream) {
  check(cudaStreamWaitEvent(stream, event.get(), 0), "make a stream wait for an event");
}

/// Throws if the GPU has failed.
inline bool has_happened(const unique_event& event) {
  const cudaError_t answer = cudaEventQuery(event.get());
  if (answer != cudaErrorNotReady) {
    check(answer, "finish work on the GPU");
  }
  return is_complete(answer);
}

inline void copy_async(void* to, const void* from, std::size_t size, cudaStream_t stream) {
  if (size != 0 && to != from) {
    check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream), "copy GPU memory");
  }
}

inline constexpr unsigned block_size = 256;

/// The most that every architecture and toolkit lets a kernel take as arguments.
inline constexpr std::size_t max_argument_size = 4096;

template <class... Parameters>
void launch(void (*kernel)(Parameters...), std::size_t blocks, cudaStream_t stream,
            const std::type_identity_t<Parameters>&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= max_argument_size);  // NOLINT(*-sizeof-*)
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(block_size);
  config.stream = stream;
  if (blocks != 0) {
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
  }
}

/// Kernels load at their first use, which may wait for the whole device. This is a use.
template <class Kernel>
void preload(Kernel* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel),
        "load hvcore's kernels (was the program built for this GPU's architecture?)");
}

}  // namespace HVCORE_CUDA_NAMESPACE
