// The supervision policy of spawn() with a loss_policy: the job goes on after a limited number of
// lost ranks, and a spare process may be started for each.
#pragma once

#include <unistd.h>

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include <hvcore/detail/launch/replacement_rank.hpp>
#include <hvcore/detail/launch/spare_rank_pool.hpp>
#include <hvcore/detail/launch/supervisor.hpp>

namespace hvcore::detail {

/// A supervision_policy. A rank counts as lost if it crashes, is killed, or throws because of
/// another rank. Any other exception is a fault of the program, and makes the job fail.
class elastic_policy {
 public:
  /// The interval is short because the survivors wait while a lost rank is killed and replaced.
  static constexpr std::chrono::milliseconds poll_interval{10};

  elastic_policy(spawned_job& job, seconds grace, int max_losses, bool replaces)
      : job_(job),
        grace_(grace),
        max_losses_(max_losses),
        replaces_(replaces),
        pool_(job.size() + max_losses) {
    while (process_count_ < job.size()) {
      add_process(process_state::active);
    }
  }

  [[nodiscard]] int process_count() const { return process_count_; }

  spawned_job::communicator_ptr connect(int index) {
    pool_[index].pid = ::getpid();
    if (index < job_.size()) {
      return job_.connect(index, &pool_);
    }
    return std::make_unique<communicator<shm_backend>>(
        replacement_rank::join(pool_, index, job_.settings()));
  }

  /// The job does not wait for a spare, since the survivors may finish without ever inviting it.
  [[nodiscard]] process_action action_for(int index) const {
    const process_state state = pool_[index].state;
    if (state == process_state::evicted) {
      return process_action::kill;
    }
    return state == process_state::active ? process_action::await : process_action::ignore;
  }

  void on_exit(int index, bool had_reported) {
    const exit_status_table& exits = job_.exits();
    if (!exits.has_failed(index)) {
      anyone_succeeded_ = true;
    } else if (had_reported && !exits.blames_another(index)) {
      fail_job(index);
    } else {
      if (!had_reported && pool_[index].state == process_state::active) {
        crashed_.push_back(index);
      }
      count_loss(index);
    }
    // This comes last. A survivor that sees it expects the replacement to have an entry in the
    // pool, although its process may not have been forked yet.
    pool_[index].state = process_state::ended;
  }

  [[nodiscard]] std::optional<seconds> grace_period() const {
    return fatal_index_ ? std::optional(grace_) : std::nullopt;
  }

  void check_outcome() const {
    const exit_status_table& exits = job_.exits();
    if (fatal_index_) {
      exits.raise_failure_of(*fatal_index_);
    }
    if (!anyone_succeeded_) {
      exits.raise_first_failure();
    }
    // A crash is tolerated only if the survivors recovered from it. A rank that crashed after the
    // last collective may have been saving the result.
    for (const int index : crashed_) {
      if (!pool_[index].was_recovered_from) {
        exits.raise_failure_of(index);
      }
    }
  }

 private:
  void add_process(process_state initial) { pool_[process_count_++].state = initial; }

  void count_loss(int index) {
    if (++losses_ > max_losses_) {
      fail_job(index);
    } else if (replaces_ && !fatal_index_) {
      add_process(process_state::spare);
    }
  }

  void fail_job(int index) {
    if (!fatal_index_) {
      fatal_index_ = index;
    }
  }

  spawned_job& job_;
  seconds grace_;
  int max_losses_;
  bool replaces_;
  spare_rank_pool pool_;
  int process_count_ = 0;
  int losses_ = 0;
  bool anyone_succeeded_ = false;
  std::vector<int> crashed_;        // The active ranks that exited without reporting why.
  std::optional<int> fatal_index_;  // The process whose failure made the job fail.
};

}  // namespace hvcore::detail
