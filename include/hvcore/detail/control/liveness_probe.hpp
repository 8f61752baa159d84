// The bookkeeping of the liveness probe, which finds the ranks that are holding up an operation.
// It sends nothing itself; control_channel carries its messages.
#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail::control {

/// Records which ranks have answered that they are waiting, and therefore are not the cause of a
/// stall. There is no separate request: a rank starts a probe by sending its own answer to all
/// others, and each rank that is waiting then does the same. So no heartbeat is sent while the job
/// makes progress.
///
/// An answer stays valid for as long as the operation lasts, so a rank that polls only now and then
/// is not blamed. If all ranks have answered and the operation still does not end, one of them may
/// have stopped since, so the probe is repeated as a new attempt.
class liveness_probe {
 public:
  /// Identifies a probe. A later probe compares greater.
  struct id {
    std::uint64_t operation = 0;
    std::uint64_t attempt = 0;

    friend std::strong_ordering operator<=>(const id&, const id&) = default;
  };

  /// Returns the answer of a rank that has finished `operation`. It counts for every attempt in
  /// that operation, and it does not ask the other ranks to answer.
  static id final_answer(std::uint64_t operation) { return {operation, last_attempt}; }

  explicit liveness_probe(int ranks) : answered_(static_cast<std::size_t>(ranks)) {}

  [[nodiscard]] int size() const { return static_cast<int>(answered_.size()); }

  /// Returns the latest probe that any rank is known to have started.
  [[nodiscard]] id latest() const { return latest_; }

  /// Starts or joins a probe, for a rank that is stalled in `operation`. The ranks that do not
  /// answer the returned probe are the ones to report.
  id start(std::uint64_t operation) {
    latest_ = std::max(latest_, id{.operation = operation});
    if (absent_from(latest_).empty()) {
      ++latest_.attempt;
    }
    return latest_;
  }

  void note_answer(int rank, id probe) {
    answered_[static_cast<std::size_t>(rank)] = probe;
    if (probe.attempt != last_attempt) {
      latest_ = std::max(latest_, probe);
    }
  }

  /// Returns whether `rank` has answered `probe` or a later one.
  [[nodiscard]] bool has_answered(int rank, id probe) const {
    return answered_[static_cast<std::size_t>(rank)] >= probe;
  }

  [[nodiscard]] std::vector<int> absent_from(id probe) const {
    std::vector<int> absent;
    for (int rank = 0; rank < size(); ++rank) {
      if (!has_answered(rank, probe)) {
        absent.push_back(rank);
      }
    }
    return absent;
  }

 private:
  static constexpr std::uint64_t last_attempt = std::numeric_limits<std::uint64_t>::max();

  std::vector<id> answered_;  // The last answer of each rank.
  id latest_;
};

}  // namespace hvcore::detail::control
