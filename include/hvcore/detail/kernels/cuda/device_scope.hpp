// Switches the calling thread to a GPU and back, without touching any other GPU.
#pragma once

#include <cuda_runtime.h>

#include <hvcore/detail/kernels/cuda/namespace.hpp>

struct CUctx_st;

namespace HVCORE_CUDA_NAMESPACE {

/// The driver's two functions for the calling thread's context. The runtime looks them up, so that
/// programs need not link the driver. They are null if there is no driver.
struct context_functions {
  int (*get)(CUctx_st**) = find<int(CUctx_st**)>("cuCtxGetCurrent");
  int (*set)(CUctx_st*) = find<int(CUctx_st*)>("cuCtxSetCurrent");

  static const context_functions& instance() {
    static const context_functions found;
    return found;
  }

 private:
  template <class Function>
  static Function* find(const char* name) {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
    return reinterpret_cast<Function*>(function);
  }
};

inline int current_device() {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

/// Makes a device current, and restores the thread's context on destruction. A failure is reported
/// by the next CUDA call. Restoring the device instead would make a context on GPU 0, which takes
/// half a gigabyte there, for every rank with a thread that has never chosen a device.
///
/// It also relaxes the thread's stream capture mode, so that the thread may query events while the
/// application captures a graph on another stream.
class device_scope {
 public:
  explicit device_scope(int device) {
    if (driver_.get != nullptr) {
      driver_.get(&previous_);
    }
    switched_ = previous_ == nullptr || current_device() != device;
    if (switched_) {
      cudaSetDevice(device);
    }
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }

  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;

  ~device_scope() {
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    if (switched_ && driver_.set != nullptr) {
      driver_.set(previous_);
    }
  }

 private:
  const context_functions& driver_ = context_functions::instance();
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  CUctx_st* previous_ = nullptr;
  bool switched_;
};

}  // namespace HVCORE_CUDA_NAMESPACE
