#pragma once

#include <chrono>
#include <ctime>

namespace hvcore::detail {

using clock = std::chrono::steady_clock;

/// The time at the kernel's last tick: a few milliseconds behind clock::now(), and much cheaper.
inline clock::time_point coarse_now() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return clock::time_point(std::chrono::seconds(now.tv_sec) +
                           std::chrono::nanoseconds(now.tv_nsec));
}

}  // namespace hvcore::detail
