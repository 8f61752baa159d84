// Admission holds submitted calls back until the negotiator may have them.
#pragma once

#include <utility>
#include <vector>

#include <hvcore/detail/engine/diagnostics/timeline_recorder.hpp>
#include <hvcore/detail/engine/operation.hpp>
#include <hvcore/detail/negotiation/negotiator.hpp>
#include <hvcore/detail/support/hash_table.hpp>

namespace hvcore::detail {

/// Most calls go to the negotiator at once. There are three exceptions:
/// - A call that is made after a join waits until the join has completed.
/// - A call with the name of a pending rejected call waits until that one is matched, because the
///   negotiator allows one pending call for each key.
/// - A join waits for the calls of the second kind.
class admission {
 public:
  admission(negotiator& calls, timeline_recorder& timeline) : calls_(calls), timeline_(timeline) {}

  /// Returns this rank's pending join, or null.
  [[nodiscard]] operation* join() const { return join_; }

  /// Returns the calls that wait for a rejected call of the same name.
  [[nodiscard]] const std::vector<operation*>& blocked() const { return blocked_; }
  [[nodiscard]] bool is_empty() const { return held_.empty(); }

  /// Whether any call so far has had a timeout of its own.
  [[nodiscard]] bool has_seen_own_timeout() const { return has_seen_own_timeout_; }

  void adopt(operation_queue& submitted) { held_.splice(submitted); }

  void admit() {
    if (!held_.empty() && join_ == nullptr) {
      admit_held();
    }
  }

  operation& complete_join() { return *std::exchange(join_, nullptr); }

  [[gnu::cold]] void note_matched(const operation& rejected) {
    rejected_.erase(rejected.key);
    const std::vector<operation*> waiting = std::move(blocked_);
    for (operation* op : waiting) {
      propose(*op);
    }
  }

 private:
  [[gnu::noinline]] void admit_held() {
    const clock::time_point now = coarse_now();
    while (!held_.empty() && join_ == nullptr) {
      const bool is_join = held_.front().is_join();
      if (is_join && !blocked_.empty()) {
        return;
      }
      operation& op = *held_.pop();
      op.waiting_since = now;
      op.suspensions = {};
      op.stall_reported = false;
      op.contributors.clear();
      has_seen_own_timeout_ |= op.has_own_timeout();
      if (op.submitted_at != clock::time_point() && timeline_.is_on()) {
        timeline_.record_submission(op);
      }
      if (is_join) {
        join_ = &op;
        calls_.join();
      } else {
        propose(op);
      }
    }
  }

  void propose(operation& op) {
    if (rejected_.size() != 0 && rejected_.find(op.key) != nullptr) {
      blocked_.push_back(&op);
      return;
    }
    if (op.is_rejected()) {
      rejected_[op.key] = &op;
    }
    calls_.submit(op);
  }

  negotiator& calls_;
  timeline_recorder& timeline_;
  operation_queue held_;
  operation* join_ = nullptr;
  bool has_seen_own_timeout_ = false;
  hash_table<operation*> rejected_;  // The pending rejected calls, by key.
  std::vector<operation*> blocked_;  // The calls that wait for those.
};

}  // namespace hvcore::detail
