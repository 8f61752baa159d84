// The search for faster transfer sizes. Pure logic: ranks that give it the same times agree.
#pragma once

#include <cstddef>

namespace hvcore::detail {

/// In bytes; 0 for one that is not to be changed.
struct transfer_sizes {
  std::size_t fusion = 0;
  std::size_t chunk = 0;
};

/// Smaller sizes challenge the best so far, one at a time, in pairs of steps. A challenger must win
/// nearly every pair and by a margin, so noise and drift leave the defaults in place.
class tuning_search {
 public:
  static constexpr int warm_up_steps = 3;
  static constexpr int challengers = 6;
  static constexpr int pairs = 7;
  static constexpr int most_steps = warm_up_steps + challengers * 2 * pairs;

  explicit tuning_search(transfer_sizes defaults) : defaults_(defaults), best_(defaults) {
    next_challenger();
  }

  [[nodiscard]] bool is_settled() const { return challenger_ == challengers; }

  /// For the coming step.
  [[nodiscard]] transfer_sizes sizes() const {
    return !is_settled() && is_challengers_step() ? challenger_sizes() : best_;
  }

  /// The time that the step with sizes() took.
  [[gnu::cold]] void record(double time) {
    if (warm_up_left_ > 0) {
      --warm_up_left_;
      return;
    }
    const bool by_challenger = is_challengers_step();
    (by_challenger ? duel_.challenger_total : duel_.best_total) += time;
    duel_.lead += by_challenger ? -time : time;
    if (++duel_.steps % 2 != 0) {
      return;
    }
    duel_.losses += duel_.lead > 0 ? 0 : 1;
    duel_.lead = 0;
    if (duel_.losses > 1) {
      next_challenger();
    } else if (duel_.steps == 2 * pairs) {
      best_ = duel_.challenger_total < 0.97 * duel_.best_total ? challenger_sizes() : best_;
      next_challenger();
    }
  }

 private:
  static constexpr std::size_t least_size = 4096;

  struct duel {
    int steps = 0;
    int losses = 0;
    double lead = 0;  // The challenger's, in this pair.
    double challenger_total = 0;
    double best_total = 0;
  };

  /// They take turns to go first.
  [[nodiscard]] bool is_challengers_step() const {
    return warm_up_left_ == 0 && (duel_.steps % 4 == 1 || duel_.steps % 4 == 2);
  }

  [[nodiscard]] bool varies_chunk() const { return challenger_ < challengers / 2; }

  /// Chunks of a half, a quarter and an eighth; then batches of a quarter, a 16th and a 64th.
  [[nodiscard]] std::size_t varied_size() const {
    const int level = challenger_ % (challengers / 2) + 1;
    return varies_chunk() ? defaults_.chunk >> level : defaults_.fusion >> (2 * level);
  }

  [[nodiscard]] transfer_sizes challenger_sizes() const {
    transfer_sizes tried = best_;
    (varies_chunk() ? tried.chunk : tried.fusion) = varied_size();
    return tried;
  }

  void next_challenger() {
    duel_ = {};
    do {
      ++challenger_;
    } while (!is_settled() && varied_size() < least_size);
  }

  transfer_sizes defaults_;
  transfer_sizes best_;
  int warm_up_left_ = warm_up_steps;
  int challenger_ = -1;
  duel duel_;
};

}  // namespace hvcore::detail
