// Describes a group of ranks on one host. Users get this type through <hvcore/backends/shm.hpp>.
#pragma once

#include <string>

#include <hvcore/limits.hpp>

namespace hvcore {

/// Identifies one rank of a group that shares memory. Processes or threads of one host form a group
/// if they belong to the same user and give the same `size` and `job`.
struct shm_group {
  /// This rank, from 0 to `size - 1`.
  int rank = 0;

  /// The number of ranks, from 1 to max_shm_ranks.
  int size = 1;

  /// Any text that no other group uses while it starts on this host. A group of one needs none.
  std::string job{};
};

}  // namespace hvcore
