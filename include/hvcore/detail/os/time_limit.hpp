// Puts a time limit on a blocking call that another thread can interrupt.
#pragma once

#include <poll.h>

#include <atomic>
#include <chrono>
#include <vector>

#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/os/poller.hpp>
#include <hvcore/detail/os/thread.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail {

/// Calls a function on a thread of its own, unless it is destroyed first. The destructor waits for
/// a call that has begun.
class time_limit {
 public:
  /// `interrupt` must not throw, and must outlive this object.
  time_limit(std::chrono::duration<double> limit, function_ref<void()> interrupt) {
    const blocked_signals inherited;
    thread_ = joining_thread([this, limit, interrupt, start = clock::now()] {
      while (!is_cancelled_) {
        const std::chrono::duration<double> left = limit - (clock::now() - start);
        if (left.count() <= 0) {
          return interrupt();
        }
        std::vector<pollfd> none;
        poller_.sleep(left, none);
      }
    });
  }

  time_limit(const time_limit&) = delete;
  time_limit& operator=(const time_limit&) = delete;

  ~time_limit() {
    is_cancelled_ = true;
    poller_.wake();
  }

 private:
  poller poller_;
  std::atomic<bool> is_cancelled_ = false;
  joining_thread thread_;  // It comes last, so that it is joined first.
};

}  // namespace hvcore::detail
