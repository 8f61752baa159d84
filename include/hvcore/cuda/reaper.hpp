#pragma once

#include <chrono>
#include <exception>
#include <future>
#include <thread>
#include <utility>

#include <hvcore/cuda/runtime.hpp>
#include <hvcore/platform/thread.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// Freeing GPU memory waits for the whole device, and NCCL's teardown for the other ranks, either
/// perhaps for ever. So `release` runs on a thread of its own, with `device` current, and the
/// caller waits for it only for `patience`. If there is no thread to be had, the resource is never
/// released.
template <class Release>
void release_aside(int device, Release release,
                   std::chrono::milliseconds patience = std::chrono::milliseconds(100)) noexcept
    try {
  std::packaged_task<void()> task([device, release] {
    cudaSetDevice(device);
    const device_scope scope(device);
    release();
  });
  const std::future<void> done = task.get_future();
  const blocked_signals for_the_new_thread;
  std::thread(std::move(task)).detach();
  done.wait_for(patience);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
}

}  // namespace HVCORE_CUDA_NAMESPACE
