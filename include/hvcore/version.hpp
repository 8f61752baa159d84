// The version of hvcore.
#pragma once

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore {

// CMakeLists.txt reads the package version from these three lines.
inline constexpr int version_major = 0;
inline constexpr int version_minor = 1;
inline constexpr int version_patch = 0;

namespace detail {

/// Raise this with any change to what ranks send each other or keep in shared memory.
inline constexpr int protocol_version = 6;

}  // namespace detail
}  // namespace hvcore
