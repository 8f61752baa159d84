#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include <hvcore/config.hpp>
#include <hvcore/platform/clock.hpp>
#include <hvcore/platform/thread.hpp>

namespace hvcore::detail {

/// The thread that moves requests on while nobody waits for them, and when it wakes. The engine's
/// mutex guards all of it.
class background_thread {
 public:
  explicit background_thread(seconds delay)
      : delay_(std::chrono::duration_cast<clock::duration>(delay)) {}

  [[nodiscard]] bool is_started() const { return static_cast<bool>(thread_); }
  [[nodiscard]] thread_id id() const { return thread_.id(); }

  template <class Body>
  [[gnu::cold]] void start(Body body) {
    const blocked_signals for_the_new_thread;
    thread_ = joining_thread(body);
    thread_.set_name("hvcore");
  }

  /// While the thread is letting requests gather, this only sets a flag. So a burst of them costs
  /// one wake-up, and one that is waited for at once never involves the thread.
  [[gnu::noinline]] void request() {
    is_wanted_ = true;
    if (std::exchange(is_asleep_, false)) {
      wake_.notify_one();
    }
  }

  /// A caller is driving, so the requests that began the pause need the thread no more.
  void postpone() { is_postponed_ = true; }

  /// Cuts its pause short.
  void hurry() {
    is_hurried_ = true;
    wake_.notify_one();
  }

  /// Destroying the result joins the thread, so release the mutex first.
  joining_thread release() { return std::move(thread_); }

  /// For the thread: sleeps until it is wanted or hurried. To `keep_watch`, it wakes now and then.
  [[gnu::cold]] void pause(std::unique_lock<std::mutex>& lock, bool keep_watch) {
    is_asleep_ = !is_wanted_ && !is_hurried_;
    if (is_asleep_ && keep_watch) {
      wake_.wait_until(lock, clock::now() + clock::duration(std::chrono::milliseconds(20)));
    } else if (is_asleep_) {
      wake_.wait(lock);
    }
    is_asleep_ = false;
    for (is_postponed_ = true; is_postponed_ && is_wanted_ && !is_hurried_;) {
      is_wanted_ = is_postponed_ = false;
      wake_.wait_until(lock, clock::now() + delay_);
    }
    is_hurried_ = false;
  }

 private:
  clock::duration delay_;
  joining_thread thread_;
  std::condition_variable wake_;
  bool is_wanted_ = false;
  bool is_asleep_ = false;
  bool is_hurried_ = false;
  bool is_postponed_ = false;
};

}  // namespace hvcore::detail
