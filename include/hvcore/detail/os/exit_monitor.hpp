// Lets the destructors of static objects find out that the process is exiting with an error.
#pragma once

#include <atomic>
#include <cstdlib>

#include <hvcore/detail/os/library.hpp>

namespace hvcore::detail {

/// It is exported, so that shared libraries that hide their symbols still see the same one.
[[gnu::visibility("default")]] inline std::atomic<bool> is_exiting_with_error = false;

/// Has exit() set `is_exiting_with_error` if its status is not 0. That happens before it destroys
/// the static objects that exist at the first call of this function. Only glibc reveals the status.
[[gnu::cold]] inline void monitor_exit() {
#if defined(__GLIBC__)
  static std::atomic<bool> is_registered = false;
  if (!is_registered.exchange(true)) {
    void (*const note)(int, void*) = [](int status, void* /*unused*/) {
      is_exiting_with_error = status != 0;
    };
    keep_loaded(note);
    ::on_exit(note, nullptr);
  }
#endif
}

}  // namespace hvcore::detail
