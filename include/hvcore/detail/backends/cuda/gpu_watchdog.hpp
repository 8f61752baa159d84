// Applies the stall report, the timeout and the failure detector to work that is queued on the GPU.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include <hvcore/detail/backends/cuda/device_ops.hpp>
#include <hvcore/detail/backends/cuda/event_ring.hpp>
#include <hvcore/detail/os/suspension.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// A GPU that waits for a lost rank waits for ever and reports nothing, so the host has to notice.
/// This does the job of NCCL watchdogs in training frameworks, but has no thread of its own: the
/// thread that holds the progress token calls it.
class gpu_watchdog {
 public:
  gpu_watchdog(const host_group& group, event_ring& batches) : group_(group), batches_(batches) {}

  /// Returns true at most once in 4 ms, which is when inspect() should be called. That is several
  /// times within the shortest time limit that anyone would set.
  bool poll_due() {
    const clock::time_point now = coarse_now();
    const bool due = now >= next_inspection_;
    next_inspection_ = due ? now + std::chrono::milliseconds(4) : next_inspection_;
    return due;
  }

  /// Logs a stall, and throws if the work has failed or cannot finish.
  void inspect(device_ops& ops) {
    ops.check_health();
    const ticket oldest = batches_.poll_oldest_unfinished();
    if (oldest == 0) {
      return;
    }
    const clock::time_point now = coarse_now();
    if (oldest != watched_) {
      // The time that a batch has spent behind an unfinished one does not count against it.
      since_ = std::max(batches_[oldest].queued_at, last_inspection_);
      watched_ = oldest;
      reported_ = false;
      suspensions_ = {};
    }
    since_ +=
        suspensions_.excuse(now - std::max(since_, last_inspection_), group_.settings().timeout);
    last_inspection_ = now;
    check_peers(now);
    const config& settings = group_.settings();
    if (exceeds(now - since_, settings.timeout)) {
      raise<timeout_error>({"timeout: ", report(now), " ", timeout_advice(settings.timeout)});
    }
    if (exceeds(now - since_, settings.stall_warning) && !std::exchange(reported_, true)) {
      group_.watch().log(log_level::warning, concat({"stall: ", report(now)}));
    }
  }

 private:
  /// Throws if a rank is lost, but not at once. A rank may leave as soon as its own part of a batch
  /// is done, so the part of this rank gets a moment to finish too.
  void check_peers(clock::time_point now) {
    try {
      group_.check_peers();
    } catch (const error&) {
      lost_at_ = loss_ ? lost_at_ : now;
      loss_ = failure::current();
    }
    if (loss_ && now - lost_at_ >= shutdown_grace / 4) {
      loss_->raise();
    }
  }

  [[nodiscard]] std::string report(clock::time_point now) const {
    const event_ring::entry& stuck = batches_[watched_];
    return concat(
        {"rank ", group_.place().rank, " has waited ", seconds_text(seconds(now - since_).count()),
         " for its GPU to finish ", stuck.kind,
         stuck.name.empty() ? std::string() : concat({" of ", in_quotes(stuck.name.view())}),
         ". All ranks made the call, so on some rank the stream that produces it has not ",
         "got that far, or a link between the GPUs has failed."});
  }

  const host_group& group_;
  event_ring& batches_;
  clock::time_point next_inspection_{};
  clock::time_point last_inspection_{};

  // These describe the oldest unfinished batch.
  ticket watched_ = 0;
  clock::time_point since_{};
  suspension_allowance suspensions_;
  bool reported_ = false;

  // These describe a lost rank.
  std::optional<failure> loss_;
  clock::time_point lost_at_{};
};

}  // namespace HVCORE_CUDA_NAMESPACE
