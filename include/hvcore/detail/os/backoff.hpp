// Back-off for waits that nothing can wake, and that therefore poll.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include <hvcore/detail/os/clock.hpp>

namespace hvcore::detail {

/// Makes each pause a fixed fraction of the time waited so far. That bounds both the processor time
/// that polling takes and the delay that it adds.
struct backoff_policy {
  using duration = std::chrono::duration<double>;

  /// Until the wait has lasted this long, rest() yields the core instead of sleeping.
  duration yield_for{0};
  double fraction = 1.0 / 16;
  duration shortest{20e-6};
  duration longest{2e-3};

  [[nodiscard]] duration pause_after(duration waited) const {
    return std::min(std::max(waited * fraction, shortest), longest);
  }

  /// Pauses once, in a wait that has lasted `waited`.
  void rest(duration waited) const {
    if (waited < yield_for) {
      ::sched_yield();
    } else {
      ::usleep(static_cast<useconds_t>(pause_after(waited).count() * 1e6));
    }
  }
};

/// Applies a backoff_policy to a wait that starts with the first call after reset().
class backoff {
 public:
  backoff() = default;
  explicit backoff(const backoff_policy& policy) : policy_(policy) {}

  void reset() { since_ = {}; }

  /// Returns the next pause, for a caller that sleeps in its own way.
  backoff_policy::duration next() { return policy_.pause_after(waited()); }

  void sleep() { policy_.rest(waited()); }

 private:
  backoff_policy::duration waited() {
    const clock::time_point now = clock::now();
    if (since_ == clock::time_point{}) {
      since_ = now;
    }
    return now - since_;
  }

  backoff_policy policy_;
  clock::time_point since_{};
};

}  // namespace hvcore::detail
