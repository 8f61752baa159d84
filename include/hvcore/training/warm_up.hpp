// A learning-rate schedule for the first steps of training with a large batch.
#pragma once

#include <cmath>
#include <cstddef>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore {

/// A learning rate that rises linearly and then stays constant. If adding ranks has made the batch
/// larger, set `from` to the rate for one rank, and `to` to that rate times the number of ranks.
struct warm_up {
  /// The rate at step 0.
  double from = 0;

  /// The rate at step `steps` and after it.
  double to = 0;

  /// The number of steps over which the rate rises.
  std::size_t steps = 0;

  /// Returns the learning rate for a step. The first step is step 0.
  [[nodiscard]] double operator()(std::size_t step) const {
    return step < steps
               ? std::lerp(from, to, static_cast<double>(step) / static_cast<double>(steps))
               : to;
  }
};

}  // namespace hvcore
