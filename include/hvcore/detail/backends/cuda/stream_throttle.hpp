// Limits how far the host runs ahead of a communicator's stream.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <utility>

#include <hvcore/detail/kernels/cuda/runtime.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// CUDA blocks a thread that adds to a stream which holds about a thousand operations. If that
/// stream were stuck, the thread could then neither time out nor notice a lost rank. So the thread
/// waits here instead, where it can, and the stream holds at most three windows of operations.
class stream_throttle {
 public:
  /// Returns when the event has completed, or throws.
  using waiter = std::function<void(const unique_event&)>;

  /// Until this has been called, count() does not wait.
  void wait_with(waiter wait) { wait_ = std::move(wait); }

  /// Notes that about one operation is being added to `stream`.
  void count(cudaStream_t stream) {
    if (++count_ % window != 0) {
      return;
    }
    const unique_event& two_windows_ago = ends_[count_ / window % ends_.size()];
    if (wait_) {
      wait_(two_windows_ago);
    }
    record(two_windows_ago, stream);
  }

 private:
  static constexpr std::size_t window = 64;

  waiter wait_;
  std::size_t count_ = 0;
  std::array<unique_event, 2> ends_{make_event(), make_event()};
};

}  // namespace HVCORE_CUDA_NAMESPACE
