// Busy-waiting, which every wait for another rank does briefly before it sleeps.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <chrono>

#include <hvcore/detail/os/clock.hpp>

namespace hvcore::detail {

/// Tells the processor that the caller is in a polling loop.
inline void cpu_relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// An exchange between ranks that are both ready takes about this many polls. So short a wait is
/// not worth the cost of reading the clock.
inline constexpr int brief_polls = 32;

/// Whether the rank that ended this thread's last sleep was running on the same core. The kernel
/// may leave both threads there although another core is idle. Each one's polling would then keep
/// the other from running.
[[gnu::visibility("default")]] inline thread_local bool shares_core_with_waker = false;

struct spin_policy {
  /// The budget if a container has less processor time than its ranks could use.
  static constexpr std::chrono::microseconds budget_under_quota{10};

  /// How long to poll. This must be longer than a sleeping thread takes to wake. Otherwise, once
  /// one of two ranks has slept, each would fall asleep while it waits for the other to wake.
  std::chrono::nanoseconds budget = std::chrono::microseconds(200);

  /// Whether to yield the core after every poll, because the awaited rank may need it.
  bool yields = false;

  /// Whether to yield after every `brief_polls` polls while `shares_core_with_waker` is true.
  bool yields_to_waker = true;
};

/// Yields the core to the rank that shares it. That rank gives it back at once, whereas an
/// unrelated busy thread keeps it for milliseconds. After a slow yield, this thread therefore stops
/// yielding.
[[gnu::cold]] inline void yield_to_waker() {
  const clock::time_point start = clock::now();
  ::sched_yield();
  shares_core_with_waker = clock::now() - start < spin_policy().budget;
}

/// Polls `done` until it returns true or the budget is spent, and returns its last result.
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
    if (policy.yields_to_waker && !policy.yields && shares_core_with_waker) {
      yield_to_waker();
    }
    const clock::time_point now = clock::now();
    if (deadline == clock::time_point{}) {
      deadline = now + policy.budget;
    } else if (now >= deadline) {
      return done();
    }
  }
}

}  // namespace hvcore::detail
