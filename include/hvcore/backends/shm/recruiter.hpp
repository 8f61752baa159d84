#pragma once

#include <sys/types.h>

#include <cstdint>
#include <span>

namespace hvcore::detail::shm {

/// A launcher that starts processes to replace lost ranks.
class recruiter {
 public:
  /// Has the `lost` processes ended and replaced, and returns how many newcomers then wait.
  virtual int muster(std::span<const pid_t> lost) = 0;

  /// For one survivor: has the newcomers meet under `job`, as the ranks from `first` on.
  virtual void invite(std::uint64_t job, int first) = 0;

  /// Throws if a newcomer has been lost since muster().
  virtual void check_newcomers() const = 0;

 protected:
  ~recruiter() = default;
};

}  // namespace hvcore::detail::shm
