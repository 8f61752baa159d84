// The autotuner's search for faster transfer sizes. It is pure logic, so ranks that give it the
// same times get the same sizes.
#pragma once

#include <cstddef>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// Sizes in bytes. A size of 0 is not tuned.
struct transfer_sizes {
  std::size_t fusion = 0;
  std::size_t chunk = 0;
};

/// Compares smaller candidate sizes with the best so far, one candidate at a time, in pairs of
/// steps. A candidate must be faster in nearly every pair, and by 3% in total, so that noise and
/// drift leave the defaults in place.
class tuning_search {
 public:
  static constexpr int warm_up_steps = 3;
  static constexpr int candidates = 6;
  static constexpr int pairs = 7;
  static constexpr int most_steps = warm_up_steps + candidates * 2 * pairs;

  explicit tuning_search(transfer_sizes defaults) : defaults_(defaults), best_(defaults) {
    next_candidate();
  }

  [[nodiscard]] bool is_settled() const { return candidate_ == candidates; }

  /// Returns the sizes for the next step.
  [[nodiscard]] transfer_sizes sizes() const {
    return !is_settled() && is_candidate_step() ? candidate_sizes() : best_;
  }

  /// Records the time of the step that used sizes().
  [[gnu::cold]] void record(double time) {
    if (warm_up_left_ > 0) {
      --warm_up_left_;
      return;
    }
    const bool by_candidate = is_candidate_step();
    (by_candidate ? trial_.candidate_total : trial_.best_total) += time;
    trial_.lead += by_candidate ? -time : time;
    if (++trial_.steps % 2 != 0) {
      return;
    }
    trial_.losses += trial_.lead > 0 ? 0 : 1;
    trial_.lead = 0;
    if (trial_.losses > 1) {
      next_candidate();
    } else if (trial_.steps == 2 * pairs) {
      best_ = trial_.candidate_total < 0.97 * trial_.best_total ? candidate_sizes() : best_;
      next_candidate();
    }
  }

 private:
  static constexpr std::size_t least_size = 4096;

  struct trial {
    int steps = 0;
    int losses = 0;
    double lead = 0;  // How much faster the candidate is in the current pair.
    double candidate_total = 0;
    double best_total = 0;
  };

  /// The candidate goes first in every other pair.
  [[nodiscard]] bool is_candidate_step() const {
    return warm_up_left_ == 0 && (trial_.steps % 4 == 1 || trial_.steps % 4 == 2);
  }

  [[nodiscard]] bool varies_chunk() const { return candidate_ < candidates / 2; }

  /// The candidates are 1/2, 1/4 and 1/8 of the chunk size, then 1/4, 1/16 and 1/64 of the batch
  /// size.
  [[nodiscard]] std::size_t varied_size() const {
    const int level = candidate_ % (candidates / 2) + 1;
    return varies_chunk() ? defaults_.chunk >> level : defaults_.fusion >> (2 * level);
  }

  [[nodiscard]] transfer_sizes candidate_sizes() const {
    transfer_sizes tried = best_;
    (varies_chunk() ? tried.chunk : tried.fusion) = varied_size();
    return tried;
  }

  void next_candidate() {
    trial_ = {};
    do {
      ++candidate_;
    } while (!is_settled() && varied_size() < least_size);
  }

  transfer_sizes defaults_;
  transfer_sizes best_;
  int warm_up_left_ = warm_up_steps;
  int candidate_ = -1;
  trial trial_;
};

}  // namespace hvcore::detail
