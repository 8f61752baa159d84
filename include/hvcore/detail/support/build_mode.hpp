// Checks the compiler's options, and chooses between header-only and separate compilation. Every
// other header reaches this one before any code of its own.
#pragma once

// A compiler goes on after #error and would bury the message under hundreds of others. A missing
// file is the only thing that stops it.
#if __cplusplus < 202002L
#error "hvcore needs C++20 or later: compile with -std=c++20"
#include <hvcore/stopped, see the message above>
#elif !defined(__cpp_exceptions)
#error "hvcore reports errors by exceptions: compile without -fno-exceptions"
#include <hvcore/stopped, see the message above>
#endif

// The functions in detail/impl/ are inline in a header-only build. With
// HVCORE_SEPARATE_COMPILATION, only <hvcore/implementation.hpp> defines them.
#if defined(HVCORE_SEPARATE_COMPILATION)
#define HVCORE_INLINE
#else
#define HVCORE_INLINE inline
#endif

// This is HVCORE_INLINE for a function that always reaches a [[gnu::cold]] one. GCC takes all code
// after such a call for cold too and compiles it for size, which would slow a user's training loop.
// The attribute hides the function's body from its callers.
#if __has_cpp_attribute(gnu::noipa)
#define HVCORE_OUT_OF_LINE [[gnu::noipa]] HVCORE_INLINE
#else
#define HVCORE_OUT_OF_LINE [[gnu::noinline]] HVCORE_INLINE
#endif

// Every file defines this symbol. It is thread-local in only one of the two modes, and GNU's
// linkers refuse a program whose files disagree about that. Their message shows only the name.
#if defined(HVCORE_SEPARATE_COMPILATION)
#define HVCORE_MODE_STORAGE thread_local
#else
#define HVCORE_MODE_STORAGE
#endif
// NOLINTBEGIN(*-identifier-naming, *-definitions-in-headers)
extern "C" {
[[gnu::weak, gnu::visibility("hidden")]] extern HVCORE_MODE_STORAGE char
    define_HVCORE_SEPARATE_COMPILATION_in_all_files_or_none;
HVCORE_MODE_STORAGE char define_HVCORE_SEPARATE_COMPILATION_in_all_files_or_none = 0;
}
// NOLINTEND(*-identifier-naming, *-definitions-in-headers)
#undef HVCORE_MODE_STORAGE
