#pragma once

#include <utility>

#include <hvcore/engine/operation.hpp>
#include <hvcore/engine/timeline/recorder.hpp>
#include <hvcore/negotiation/negotiator.hpp>
#include <hvcore/support/hash_table.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// Passes submitted calls to the negotiator, each when it may go:
/// - a call made after a join waits for the join to complete;
/// - a call whose name was last used by a refused one waits for that refusal to be matched, since
///   a name is pending only once, and a join waits for such calls in turn.
class admission {
 public:
  admission(negotiator& calls, recorder& trace) : calls_(calls), trace_(trace) {}

  /// This rank's join, or null.
  [[nodiscard]] operation* join() const { return join_; }
  [[nodiscard]] const lean_vector<operation*>& behind_refusals() const { return behind_refusals_; }
  [[nodiscard]] bool is_empty() const { return held_.empty(); }

  void adopt(operation_queue& submitted) { held_.splice(submitted); }

  void admit() {
    if (!held_.empty() && join_ == nullptr) {
      admit_held();
    }
  }

  operation& complete_join() { return *std::exchange(join_, nullptr); }

  [[gnu::cold]] void note_matched(const operation& refusal) {
    refused_.erase(refusal.key);
    const lean_vector<operation*> waiting = std::move(behind_refusals_);
    for (operation* op : waiting) {
      propose(*op);
    }
  }

 private:
  [[gnu::noinline]] void admit_held() {
    const clock::time_point now = coarse_now();
    while (!held_.empty() && join_ == nullptr) {
      const bool is_join = held_.front().call.header.kind == collective::join;
      if (is_join && !behind_refusals_.empty()) {
        return;
      }
      operation& op = *held_.pop();
      op.waiting_since = now;
      op.reported = false;
      op.contributors.clear();
      if (op.submitted_at != clock::time_point() && trace_.is_on()) {
        trace_.submitted(op);
      }
      if (is_join) {
        join_ = &op;
        calls_.join();
      } else {
        propose(op);
      }
    }
  }

  [[gnu::noinline]] void propose(operation& op) {
    if (refused_.size() != 0 && refused_.find(op.key) != nullptr) {
      behind_refusals_.push_back(&op);
      return;
    }
    if (op.is_refusal()) {
      refused_[op.key] = &op;
    }
    calls_.submit(op);
  }

  negotiator& calls_;
  recorder& trace_;
  operation_queue held_;
  operation* join_ = nullptr;
  hash_table<operation*> refused_;  // Pending refusals, by key.
  lean_vector<operation*> behind_refusals_;
};

}  // namespace hvcore::detail
