#pragma once

#include <cstddef>

namespace hvcore {

/// Bytes in the name of a call.
inline constexpr std::size_t max_name_length = 4096;

/// Extents of one tensor.
inline constexpr std::size_t max_extents = 16;

/// The largest `config::cache_capacity`: one bit an entry must fit in half a control message.
inline constexpr std::size_t max_cache_capacity = std::size_t{1} << 18;

/// Ranks that share memory in one communicator.
inline constexpr int max_shm_ranks = 512;

/// Ranks in one communicator on Gloo. Each holds two connections to every other.
inline constexpr int max_gloo_ranks = 4096;

}  // namespace hvcore
