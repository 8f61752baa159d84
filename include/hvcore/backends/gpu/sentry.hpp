#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include <hvcore/backends/gpu/batch_log.hpp>
#include <hvcore/backends/gpu/device_link.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// Watches queued work. A GPU that waits for a lost rank waits for ever and says nothing, so the
/// host has to notice. For the driver.
class sentry {
 public:
  sentry(const host_group& group, batch_log& batches) : group_(group), batches_(batches) {}

  /// Whether inspect() is due. A few times in the shortest limit that anyone would set is enough.
  bool is_due() {
    const clock::time_point now = coarse_now();
    const bool due = now >= next_look_;
    next_look_ = due ? now + std::chrono::milliseconds(4) : next_look_;
    return due;
  }

  /// Logs a stall, and throws if the work has failed or cannot finish.
  void inspect(device_link& link) {
    link.check_health();
    const ticket oldest = batches_.oldest_unfinished();
    if (oldest == 0) {
      return;
    }
    const clock::time_point now = coarse_now();
    if (oldest != watched_) {
      // A batch answers only for the time since the one before it was last seen unfinished.
      since_ = std::max(batches_[oldest].queued_at, last_look_);
      watched_ = oldest;
      reported_ = false;
    }
    last_look_ = now;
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
  /// A rank may go as soon as its own part is done, so this one's gets a moment to finish too.
  void check_peers(clock::time_point now) {
    try {
      group_.check_peers();
    } catch (const error&) {
      lost_at_ = loss_ ? lost_at_ : now;
      loss_ = failure::current();
    }
    if (loss_ && now - lost_at_ >= parting_grace / 4) {
      loss_->raise();
    }
  }

  [[nodiscard]] text report(clock::time_point now) const {
    const batch_log::entry& stuck = batches_[watched_];
    return concat(
        {"rank ", group_.place().rank, " has waited ", seconds_text(seconds(now - since_).count()),
         " for its GPU to finish ", stuck.kind,
         stuck.name.empty() ? text() : concat({" of ", in_quotes(stuck.name.view())}),
         ". All ranks made the call, so on some rank the stream that produces it has not ",
         "got that far, or a link between the GPUs has failed."});
  }

  const host_group& group_;
  batch_log& batches_;
  clock::time_point next_look_{};
  clock::time_point last_look_{};
  ticket watched_ = 0;
  clock::time_point since_{};
  bool reported_ = false;
  std::optional<failure> loss_;
  clock::time_point lost_at_{};
};

}  // namespace HVCORE_CUDA_NAMESPACE
