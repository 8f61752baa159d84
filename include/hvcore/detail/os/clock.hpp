// The clocks that all time limits use.
#pragma once

#include <chrono>
#include <ctime>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

using clock = std::chrono::steady_clock;

/// Returns the time of the kernel's last tick. It may be a few milliseconds behind clock::now(),
/// but is much cheaper to read.
inline clock::time_point coarse_now() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return clock::time_point(std::chrono::seconds(now.tv_sec) +
                           std::chrono::nanoseconds(now.tv_nsec));
}

}  // namespace hvcore::detail
