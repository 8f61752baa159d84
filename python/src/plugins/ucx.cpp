// The plugin hvcore._ucx, whose table describes UCX's data plane.

#include <ucs/debug/debug.h>

#include <csignal>
#include <string_view>

#include <hvcore/detail/backends/ucx/data_plane.hpp>
#include <hvcore/detail/os/library.hpp>
#include <hvcore/detail/support/environment.hpp>

#include "plugin.hpp"

namespace hvcore::python {
namespace {

/// UCX installs handlers as soon as it is loaded, and its handler of SIGHUP keeps a rank alive when
/// its terminal has closed. This restores the earlier ones, unless the user has asked for UCX's.
void remove_signal_handlers() {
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
}

}  // namespace
}  // namespace hvcore::python

PyMODINIT_FUNC PyInit__ucx() {  // NOLINT(*-reserved-identifier, *-identifier-naming)
  hvcore::python::remove_signal_handlers();
  return hvcore::python::make_plugin("hvcore._ucx", hvcore::detail::ucx::kind);
}
