// Checks that all ranks of a group make together before they set something up. Each takes the value
// of every rank, in rank order, so all ranks throw the same error.
#pragma once

#include <sys/eventfd.h>

#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/os/file.hpp>

namespace hvcore::detail::bootstrap {

/// Returns whether this process can open `count` more file descriptors.
[[gnu::cold]] inline bool has_spare_descriptors(std::size_t count) {
  std::vector<file_descriptor> taken(count);
  for (file_descriptor& each : taken) {
    each = file_descriptor(::eventfd(0, EFD_CLOEXEC));
    if (!each) {
      return false;
    }
  }
  return true;
}

/// Throws resource_error unless has_spare_descriptors() was true on every rank. A rank that ran out
/// of them in the middle of a rendezvous could not always tell the others.
[[gnu::cold]] inline void check_descriptors(std::span<const char> has_enough) {
  for (std::size_t rank = 0; rank < has_enough.size(); ++rank) {
    if (has_enough[rank] == 0) {
      raise<relayed_resource_error>({"rank ", rank, " has too many open files (ulimit -n)"});
    }
  }
}

/// Throws mismatch_error unless all ranks agree on backend_context::is_cross_level.
[[gnu::cold]] inline void check_same_level(std::span<const char> is_cross_level) {
  for (std::size_t rank = 1; rank < is_cross_level.size(); ++rank) {
    if (is_cross_level[rank] != is_cross_level[0]) {
      const bool first_has = is_cross_level[0] != 0;
      raise<mismatch_error>({"ranks disagree about their backend: rank ", first_has ? 0 : rank,
                             " uses a hierarchy but rank ", first_has ? rank : 0,
                             " does not; check HVCORE_BACKEND"});
    }
  }
}

}  // namespace hvcore::detail::bootstrap
