#pragma once

#include <cmath>
#include <cstddef>

namespace hvcore {

/// A learning rate that rises in a straight line and then stays. Where more ranks make the batch
/// larger, go `from` one rank's rate `to` that times the number of ranks.
struct warm_up {
  double from = 0;
  double to = 0;
  std::size_t steps = 0;

  /// Steps count from 0.
  [[nodiscard]] double operator()(std::size_t step) const {
    return step < steps
               ? std::lerp(from, to, static_cast<double>(step) / static_cast<double>(steps))
               : to;
  }
};

}  // namespace hvcore
