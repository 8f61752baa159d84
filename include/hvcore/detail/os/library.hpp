// Finds the shared library that holds some code, and keeps it loaded.
#pragma once

#include <dlfcn.h>

#include <string_view>

namespace hvcore::detail {

// Before glibc 2.34 these functions are in libdl, which users of hvcore need not link. A weak
// reference is null in a program without it, and such a program cannot unload anything either.
// NOLINTBEGIN(*-use-anonymous-namespace)
[[maybe_unused, gnu::weakref("dladdr")]] static int weak_dladdr(const void* address, Dl_info* info);
[[maybe_unused, gnu::weakref("dlopen")]] static void* weak_dlopen(const char* path, int flags);
// NOLINTEND(*-use-anonymous-namespace)

/// Returns the path of the program or library that holds `function`, or null if it is unknown.
template <class Function>
const char* library_of(Function* function) {
  Dl_info found{};
  const bool is_known =
      &weak_dladdr != nullptr && weak_dladdr(reinterpret_cast<const void*>(function), &found) != 0;
  return is_known ? found.dli_fname : nullptr;
}

/// Makes dlclose() leave the library that holds `function` in memory.
///
/// Each plugin has its own copy of hvcore's code. If it hands the engine a pointer to that code
/// which outlasts its call, such as the start of a thread, the copy must outlast the plugin.
template <class Function>
[[gnu::cold]] void keep_loaded(Function* function) {
  if (const char* const path = library_of(function); path != nullptr && &weak_dlopen != nullptr) {
    weak_dlopen(path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  }
}

}  // namespace hvcore::detail
