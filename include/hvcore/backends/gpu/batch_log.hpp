#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/cuda/runtime.hpp>
#include <hvcore/options.hpp>
#include <hvcore/platform/clock.hpp>
#include <hvcore/spaces/device.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// The batches that the GPU may not have finished, each with an event behind it. Events are reused,
/// so a steady state creates none. Thread-safe. The device is current.
class batch_log {
 public:
  struct entry {
    unique_event end;
    std::string_view kind;
    call_name name;
    clock::time_point queued_at;
  };

  /// A batch whose event has happened counts as finished only while `is_trusted()`.
  explicit batch_log(std::function<bool()> is_trusted) : is_trusted_(std::move(is_trusted)) {}

  ticket add(std::string_view kind, std::string_view name, cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    if (queued_ - finished_ == ring_.size() && (ring_.empty() || !retire_oldest())) {
      grow();
    }
    entry& next = at(queued_ + 1);
    record(next.end, stream);
    next.kind = kind;
    next.name.assign(name);
    next.queued_at = coarse_now();
    return ++queued_;
  }

  /// False if the GPU has failed; that is for oldest_unfinished() to report.
  bool has_finished(ticket batch) {
    const std::lock_guard lock(mutex_);
    if (batch > finished_ && !abandoned_ && is_complete(cudaEventQuery(at(batch).end.get())) &&
        is_trusted_()) {
      finished_ = batch;
    }
    return batch <= finished_;
  }

  /// Whether any batch is not yet known to have finished. It asks nothing of CUDA.
  [[nodiscard]] bool may_be_busy() {
    const std::lock_guard lock(mutex_);
    return finished_ != queued_;
  }

  [[nodiscard]] ticket last() {
    const std::lock_guard lock(mutex_);
    return queued_;
  }

  void order_after(ticket batch, cudaStream_t consumer) {
    const std::lock_guard lock(mutex_);
    if (batch > finished_) {
      check<usage_error>(cudaStreamWaitEvent(consumer, at(batch).end.get(), 0),
                         "wait on the stream");
    }
  }

  /// 0 if there is none. Throws if the GPU has failed.
  ticket oldest_unfinished() {
    const std::lock_guard lock(mutex_);
    while (finished_ != queued_ && retire_oldest()) {
    }
    return finished_ != queued_ ? finished_ + 1 : 0;
  }

  /// For the thread that adds, which is the only one to change entries.
  [[nodiscard]] const entry& operator[](ticket batch) { return at(batch); }

  /// Cancelled work ends too, and must not then pass for finished.
  void abandon() {
    const std::lock_guard lock(mutex_);
    abandoned_ = true;
  }

 private:
  entry& at(ticket batch) { return ring_[batch % ring_.size()]; }

  bool retire_oldest() {
    const bool finished = has_happened(at(finished_ + 1).end) && is_trusted_();
    finished_ += finished ? 1 : 0;
    return finished;
  }

  void grow() {
    std::vector<entry> grown(std::max<std::size_t>(2 * ring_.size(), 8));
    for (ticket batch = queued_ + 1; batch <= finished_ + grown.size(); ++batch) {
      grown[batch % grown.size()].end = make_event();
    }
    for (ticket batch = finished_ + 1; batch <= queued_; ++batch) {
      grown[batch % grown.size()] = std::move(at(batch));
    }
    ring_ = std::move(grown);
  }

  std::function<bool()> is_trusted_;
  std::mutex mutex_;
  std::vector<entry> ring_;
  ticket queued_ = 0;
  ticket finished_ = 0;
  bool abandoned_ = false;
};

}  // namespace HVCORE_CUDA_NAMESPACE
