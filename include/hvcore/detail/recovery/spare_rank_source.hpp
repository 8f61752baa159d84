// The interface through which a recovery asks the launcher for replacements of lost ranks.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <span>
#include <vector>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// A launcher that starts a spare process for each lost rank. A spare waits until the survivors
/// invite it to their rendezvous.
class spare_rank_source {
 public:
  /// Has the `lost` processes killed and replaced, and returns how many spares are then waiting.
  /// Every survivor calls it. The two functions below refer to the spares that it counted.
  virtual int claim_spares(std::span<const pid_t> lost) = 0;

  /// Tells the spares to join the rendezvous named `job`, as the ranks from `first_rank` on. Only
  /// one survivor calls it.
  virtual void invite_claimed(std::uint64_t job, int first_rank) = 0;

  /// Throws backend_error if one of the spares has ended since it was claimed.
  virtual void check_claimed() const = 0;

  /// Returns the launcher's index of a process: its rank if it is one of the initial ranks, and a
  /// number from the initial size upwards if it is a replacement.
  [[nodiscard]] virtual int index_of_process(pid_t process) const = 0;

 protected:
  ~spare_rank_source() = default;
};

/// `of(backend)` returns the launcher's index of each rank of a backend that regroup() has made.
/// The timeline shows ranks under these numbers. The list is empty unless the backend can have
/// replacements, which no earlier communicator has given a number.
template <class Backend>
struct launcher_indices {
  static std::vector<int> of(const Backend& /*backend*/) { return {}; }
};

}  // namespace hvcore::detail
