// Waiting by polling.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include <hvcore/platform/clock.hpp>

namespace hvcore::detail {

inline void cpu_relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// A wait of this many polls is the cost of an exchange itself, and not worth reading the clock
/// for.
inline constexpr int brief_polls = 32;

/// Whether this thread's last sleep was ended by another rank from the same core. The kernel may
/// keep two threads there although a core is idle, and each would then poll in the other's way.
[[gnu::visibility("default")]] inline thread_local bool woke_beside_rank = false;

struct spin_policy {
  /// Longer than a sleeping thread takes to wake, or two ranks would put each other to sleep in
  /// turn for ever.
  std::chrono::nanoseconds budget = std::chrono::microseconds(200);

  /// Whether to offer the core between polls, because the awaited rank may need it.
  bool yields = false;

  /// Whether to offer it now and then while `woke_beside_rank` holds.
  bool makes_room = true;
};

/// Offers the core, and stops such offers if it was long in coming back: any busy thread can take
/// it for milliseconds, where a rank answers at once.
[[gnu::cold]] inline void make_room_for_rank() {
  const clock::time_point start = clock::now();
  ::sched_yield();
  woke_beside_rank = clock::now() - start < spin_policy().budget;
}

/// Polls `done` until it holds or the budget is spent, and returns whether it held.
template <class Done>
bool spin_until(const spin_policy& policy, Done&& done) {
  const int polls_per_reading = policy.yields ? 1 : brief_polls;
  clock::time_point deadline{};
  while (true) {
    for (int poll = 0; poll < polls_per_reading; ++poll) {
      if (done()) {
        return true;
      }
      if (policy.yields) {
        ::sched_yield();
      } else {
        cpu_relax();
      }
    }
    if (policy.makes_room && !policy.yields && woke_beside_rank) {
      make_room_for_rank();
    }
    const clock::time_point now = clock::now();
    if (deadline == clock::time_point{}) {
      deadline = now + policy.budget;
    } else if (now >= deadline) {
      return done();
    }
  }
}

/// For a wait that nothing can wake. Pauses grow with the silence, which bounds both the processor
/// time spent and the delay added.
class growing_pause {
 public:
  using duration = std::chrono::duration<double>;

  void reset() { since_ = {}; }

  duration next() {
    const clock::time_point now = clock::now();
    since_ = since_ == clock::time_point{} ? now : since_;
    return std::clamp(duration(now - since_) / 16, duration(20e-6), duration(2e-3));
  }

  void sleep() { ::usleep(static_cast<useconds_t>(next().count() * 1e6)); }

 private:
  clock::time_point since_{};
};

}  // namespace hvcore::detail
