// Releases GPU resources on another thread, so that a destructor cannot hang.
#pragma once

#include <chrono>
#include <exception>
#include <future>
#include <thread>
#include <utility>

#include <hvcore/detail/kernels/cuda/runtime.hpp>
#include <hvcore/detail/os/thread.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// Calls `release` on a new thread with `device` current, and waits for it for `timeout` at most.
/// The result becomes ready when it has returned. If no thread can be started, the resource is
/// leaked, and the result is not valid.
///
/// Freeing GPU memory waits for the whole device, and destroying an NCCL communicator waits for the
/// other ranks. After a failure, either wait may never end.
template <class Release>
std::future<void> release_in_background(
    int device, Release release,
    std::chrono::milliseconds timeout = std::chrono::milliseconds(100)) noexcept try {
  std::packaged_task<void()> task([device, release] {
    const device_scope scope(device);
    release();
  });
  std::future<void> done = task.get_future();
  const blocked_signals for_the_new_thread;
  std::thread(std::move(task)).detach();
  done.wait_for(timeout);
  return done;
} catch (const std::exception&) {
  return {};
}

}  // namespace HVCORE_CUDA_NAMESPACE
