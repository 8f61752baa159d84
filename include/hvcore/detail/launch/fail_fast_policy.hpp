// The supervision policy of plain spawn(): the first rank that fails makes the job fail.
#pragma once

#include <chrono>
#include <optional>

#include <hvcore/detail/launch/supervisor.hpp>

namespace hvcore::detail {

/// A supervision_policy.
class fail_fast_policy {
 public:
  static constexpr std::chrono::milliseconds poll_interval{100};

  fail_fast_policy(spawned_job& job, seconds grace) : job_(job), grace_(grace) {}

  [[nodiscard]] int process_count() const { return job_.size(); }

  [[nodiscard]] spawned_job::communicator_ptr connect(int index) const {
    return job_.connect(index, nullptr);
  }

  static process_action action_for(int /*index*/) { return process_action::await; }

  /// The table of exit statuses already holds all that this policy needs to know.
  static void on_exit(int /*index*/, bool /*had_reported*/) {}

  /// The period is ten times as long while the original cause of the failure is still to come.
  /// Killing the rank that is about to report it would leave only a peer_error to show.
  [[nodiscard]] std::optional<seconds> grace_period() const {
    if (!job_.exits().anyone_failed()) {
      return std::nullopt;
    }
    return job_.exits().root_cause_is_pending() ? grace_ * 10 : grace_;
  }

  void check_outcome() const { job_.exits().raise_first_failure(); }

 private:
  spawned_job& job_;
  seconds grace_;
};

}  // namespace hvcore::detail
