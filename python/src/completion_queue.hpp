// Tells Python's callback threads which calls have finished.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include <hvcore/detail/interface/completion_listener.hpp>

namespace hvcore::python {

/// Holds the tags that Python has given to calls, in the order in which the calls have finished.
/// No function needs the GIL.
class completion_queue {
 public:
  using tag = std::uint64_t;

  /// Moves the tags of one call to a queue when the call finishes. It allocates nothing then.
  class listener final : public detail::completion_listener {
   public:
    explicit listener(std::shared_ptr<completion_queue> queue) : queue_(std::move(queue)) {}

    void add(tag waiting) {
      const std::lock_guard lock(queue_->mutex_);
      tags_.push_back(waiting);
    }

    void on_finished() noexcept override {
      const std::lock_guard lock(queue_->mutex_);
      queue_->finished_.splice(queue_->finished_.end(), tags_);
      queue_->has_finished_.notify_one();
    }

   private:
    std::shared_ptr<completion_queue> queue_;
    std::list<tag> tags_;  // The queue's mutex guards them.
  };

  /// Waits for the next tag.
  tag take() {
    std::unique_lock lock(mutex_);
    has_finished_.wait(lock, [&] { return !finished_.empty(); });
    const tag first = finished_.front();
    finished_.pop_front();
    if (!finished_.empty()) {
      has_finished_.notify_one();
    }
    return first;
  }

 private:
  std::mutex mutex_;
  std::condition_variable has_finished_;
  std::list<tag> finished_;
};

}  // namespace hvcore::python
