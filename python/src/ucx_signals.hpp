// Keeps `import hvcore` from changing how the interpreter reacts to signals.
#pragma once

#include <csignal>
#include <string_view>

#include <hvcore/detail/os/library.hpp>
#include <hvcore/detail/support/environment.hpp>

#if defined(HVCORE_WITH_UCX)
#include <ucs/debug/debug.h>
#endif

namespace hvcore::python {

/// UCX installs handlers as soon as it is loaded, and its handler of SIGHUP keeps a rank alive when
/// its terminal has closed. This restores the earlier ones, unless the user has asked for UCX's.
inline void remove_ucx_signal_handlers() {
#if defined(HVCORE_WITH_UCX)
  if (detail::variable("UCX_HANDLE_ERRORS").is_set()) {
    return;
  }
  for (const int number : {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE}) {
    struct sigaction current{};
    ::sigaction(number, nullptr, &current);
    const char* const path = detail::library_of(current.sa_handler);
    if (path != nullptr && std::string_view(path).find("libucs") != std::string_view::npos) {
      ucs_debug_disable_signal(number);
    }
  }
#endif
}

}  // namespace hvcore::python
