// Lets the engine shorten the waits of its backend. It is apart from <hvcore/watchdog.hpp> so that
// the public headers do not need <atomic>.
#pragma once

#include <atomic>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// Counts the threads that want a communicator to end. While it is not zero, the watchdog lets no
/// wait last longer than `shutdown_grace`.
struct shutdown_counter {
  std::atomic<int> threads = 0;
};

}  // namespace hvcore::detail
