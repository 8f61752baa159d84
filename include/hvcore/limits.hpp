// hvcore's fixed limits. A call or a setting that exceeds one throws usage_error.
#pragma once

#include <cstddef>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore {

/// The most bytes that the name of a call may have.
inline constexpr std::size_t max_name_length = 4096;

/// The most extents (dimensions) that a tensor may have.
inline constexpr std::size_t max_extents = 16;

/// The largest value of `config::cache_capacity`. A control message carries one bit for each entry
/// of the cache, and those bits must fit in half of the message.
inline constexpr std::size_t max_cache_capacity = std::size_t{1} << 18;

/// The most ranks of one communicator that may share memory.
inline constexpr int max_shm_ranks = 512;

/// The most ranks of one communicator on Gloo, UCX or oneCCL. Each rank holds a connection to every
/// other, and Gloo adds a second.
inline constexpr int max_gloo_ranks = 4096;

}  // namespace hvcore
