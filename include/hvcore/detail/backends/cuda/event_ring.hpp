// Keeps track of which batches the GPU has finished.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/kernels/cuda/runtime.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/transport/device.hpp>
#include <hvcore/options.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// A ring of the batches that may be unfinished, each with an event that was recorded after its
/// work. The events are reused, so a steady state creates none. Any thread may call it, with the
/// device current. Its mutex is taken after the engine's, and before that of the host backend.
class event_ring {
 public:
  struct entry {
    unique_event end;
    std::string_view kind;
    call_name name;
    clock::time_point queued_at;
  };

  /// A batch whose event has completed counts as finished only if `confirm()` then returns true.
  /// That function is called with the mutex held, and may call the host backend.
  explicit event_ring(std::function<bool()> confirm) : confirm_(std::move(confirm)) {}

  /// Records the end of a batch whose work is in `stream`. `kind` must be a string that lasts.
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

  /// Asks the GPU whether a batch has finished. If the GPU has failed, this returns false and
  /// leaves the exception to poll_oldest_unfinished().
  bool poll_finished(ticket batch) {
    const std::lock_guard lock(mutex_);
    if (batch > finished_ && !abandoned_ && is_complete(cudaEventQuery(at(batch).end.get())) &&
        confirm_()) {
      finished_ = batch;
    }
    return batch <= finished_;
  }

  /// Returns whether any batch is not yet known to have finished. It does not call CUDA.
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

  /// Asks the GPU for the oldest unfinished batch, and returns 0 if there is none. Throws if the
  /// GPU has failed.
  ticket poll_oldest_unfinished() {
    const std::lock_guard lock(mutex_);
    while (finished_ != queued_ && retire_oldest()) {
    }
    return finished_ != queued_ ? finished_ + 1 : 0;
  }

  /// Only the thread that calls add() may use this. It needs no lock, since no other thread changes
  /// an entry.
  [[nodiscard]] const entry& operator[](ticket batch) { return at(batch); }

  /// Makes poll_finished() stay false for the batches that are unfinished now. The events of
  /// cancelled work complete too, and that must not be taken for success.
  void abandon() {
    const std::lock_guard lock(mutex_);
    abandoned_ = true;
  }

 private:
  entry& at(ticket batch) { return ring_[batch % ring_.size()]; }

  bool retire_oldest() {
    const bool finished = has_happened(at(finished_ + 1).end) && confirm_();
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

  std::function<bool()> confirm_;
  std::mutex mutex_;
  std::vector<entry> ring_;
  ticket queued_ = 0;
  ticket finished_ = 0;
  bool abandoned_ = false;
};

}  // namespace HVCORE_CUDA_NAMESPACE
