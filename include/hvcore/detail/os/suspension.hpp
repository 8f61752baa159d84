// Keeps the time for which a job was suspended out of its timeouts.
#pragma once

#include <algorithm>
#include <chrono>

#include <hvcore/detail/os/clock.hpp>

namespace hvcore::detail {

/// A wait looks at the clock several times a second. A long gap between two looks means that the
/// process was stopped, by Ctrl-Z or `scontrol suspend` for example. The other ranks were then
/// probably stopped too, so the gap should not count against them.
///
/// A program that polls very rarely has such gaps as well, and must still time out in the end. Each
/// wait therefore has an allowance, which excuses only its first few gaps.
class suspension_allowance {
 public:
  /// Returns whether a gap is long enough to matter for a wait whose time limit is `limit`.
  static bool is_long(clock::duration gap, std::chrono::duration<double> limit) {
    return limit.count() > 0 && gap > std::max(limit / 4, std::chrono::duration<double>(0.25));
  }

  /// Returns how much of `gap` the wait should leave out, which is all or nothing.
  [[gnu::cold]] clock::duration excuse(clock::duration gap, std::chrono::duration<double> limit) {
    if (!is_long(gap, limit) || excused_ == most_excused) {
      return {};
    }
    ++excused_;
    return gap;
  }

 private:
  static constexpr char most_excused = 3;

  char excused_ = 0;
};

/// Measures the length of one wait, without the time for which the process was suspended.
class wait_stopwatch {
 public:
  /// Returns the length so far. `limit` is the wait's time limit.
  [[gnu::noinline]] clock::duration read(std::chrono::duration<double> limit) {
    const clock::time_point now = clock::now();
    start_ += allowance_.excuse(now - last_reading_, limit);
    last_reading_ = now;
    return now - start_;
  }

 private:
  clock::time_point start_ = clock::now();
  clock::time_point last_reading_ = start_;
  suspension_allowance allowance_;
};

}  // namespace hvcore::detail
