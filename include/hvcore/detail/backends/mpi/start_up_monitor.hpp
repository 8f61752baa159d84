// Applies the stall report and the start-up timeout to MPI_Init_thread.
#pragma once

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <vector>

#include <hvcore/detail/os/thread.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail::mpi {

/// Waits under a watchdog, on a thread of its own, for as long as it exists.
///
/// MPI_Init_thread blocks until all ranks have called it, and it cannot be cancelled. At the time
/// limit, the monitor therefore logs the error and ends the process with status 1. MPI's launcher
/// then ends the job.
class start_up_monitor {
 public:
  /// `watch` must outlive this object, and no other thread may use it meanwhile.
  explicit start_up_monitor(const watchdog& watch) {
    const blocked_signals inherited_by_the_thread;
    thread_ = joining_thread([this, &watch] { run(watch); });
  }

  start_up_monitor(const start_up_monitor&) = delete;
  start_up_monitor& operator=(const start_up_monitor&) = delete;

  ~start_up_monitor() {
    const std::lock_guard lock(mutex_);
    is_over_ = true;
    changed_.notify_one();
  }

 private:
  void run(const watchdog& watch) {
    std::unique_lock lock(mutex_);
    try {
      watch.wait_slowly([&] { return is_over_; },
                        [&](seconds) { changed_.wait_for(lock, watch.longest_sleep()); },
                        [] { return std::vector<int>(); });
    } catch (const timeout_error& late) {
      watch.log(
          log_level::error,
          concat({late.what(), " MPI_Init_thread cannot be cancelled, so the job ends here."}));
      std::_Exit(EXIT_FAILURE);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_over_ = false;
  joining_thread thread_;  // This is last, so that it is joined before the others are destroyed.
};

}  // namespace hvcore::detail::mpi
