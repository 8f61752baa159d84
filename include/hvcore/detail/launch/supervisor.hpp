// The process launcher behind both forms of spawn(). It forks the ranks, reaps them as they exit,
// and kills any that remain when the job is over. A policy decides what an exit means for the job.
#pragma once

#include <sys/wait.h>

#include <chrono>
#include <concepts>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include <hvcore/detail/launch/spawned_job.hpp>
#include <hvcore/detail/os/child_process.hpp>
#include <hvcore/detail/os/clock.hpp>

namespace hvcore::detail {

/// What the supervisor should do about a process that is still running.
enum class process_action : std::uint8_t {
  await,   ///< The job is not over until the process has exited.
  ignore,  ///< The process may run on, but the job does not wait for it.
  kill,
};

/// The rules of a job. All functions but connect() are called in the supervising process.
template <class Policy>
concept supervision_policy = requires(Policy policy, int index, bool had_reported) {
  // The number of processes that should have been started so far. It never falls.
  { policy.process_count() } -> std::same_as<int>;

  // Called in a new process, to make its communicator.
  { policy.connect(index) } -> std::same_as<spawned_job::communicator_ptr>;

  { policy.action_for(index) } -> std::same_as<process_action>;

  // Called once for each process that has exited, when any failure of it has been recorded.
  // `had_reported` says that the process recorded that failure itself, and so did not crash.
  policy.on_exit(index, had_reported);

  // Empty until the job has failed. From then on, it is how long after the failure the remaining
  // processes get to exit by themselves.
  { policy.grace_period() } -> std::same_as<std::optional<seconds>>;

  // Called when no process is left. It throws if the job has failed.
  policy.check_outcome();

  // The longest that the supervisor sleeps. A process that is killed cannot wake it.
  { Policy::poll_interval } -> std::convertible_to<std::chrono::milliseconds>;
};

/// Sets the variables that a launcher would, so that a default-constructed communicator in a forked
/// rank finds the same group.
[[gnu::cold]] inline void export_launch(int rank, int size, const std::string& job) {
  // NOLINTBEGIN(concurrency-mt-unsafe): a forked child has one thread.
  ::setenv("HVCORE_RANK", concat({rank}).c_str(), 1);
  ::setenv("HVCORE_SIZE", concat({size}).c_str(), 1);
  ::setenv("HVCORE_JOB", job.c_str(), 1);
  // NOLINTEND(concurrency-mt-unsafe)
}

/// Puts a child_process::status() into words.
[[gnu::cold]] inline std::string describe_exit(int status) {
  if (status == child_process::unknown_status) {
    return "it ended in the middle of its work";
  }
  if (WIFSIGNALED(status)) {
    const char* name = ::strsignal(WTERMSIG(status));  // NOLINT(concurrency-mt-unsafe)
    return concat({"it was killed by signal ", WTERMSIG(status), " (", name, ")"});
  }
  return concat({"it exited with status ", WEXITSTATUS(status)});
}

template <supervision_policy Policy>
class supervisor {
 public:
  supervisor(spawned_job& job, Policy& policy) : job_(job), exits_(job.exits()), policy_(policy) {}

  /// Runs the job, and throws if the policy says that it has failed. No process is left behind.
  [[gnu::cold]] void run() {
    start_missing();
    while (true) {
      // The count is read first, so that a rank that finishes during the scan prevents the sleep.
      const std::uint32_t finished = exits_.finished_count();
      const scan_result found = scan();
      if (!found.any_awaited || grace_has_expired()) {
        break;
      }
      // A rank wakes this process when it has finished, but not again when it exits a moment later.
      exits_.sleep(finished,
                   found.any_exiting ? std::chrono::milliseconds(1) : Policy::poll_interval);
    }
    children_.clear();
    policy_.check_outcome();
  }

 private:
  struct child {
    child_process process;  ///< Its destructor kills the process if that is still running.
    bool is_reaped = false;
  };

  struct scan_result {
    bool any_awaited = false;
    bool any_exiting = false;  ///< Some process has finished its work but has not yet exited.
  };

  [[nodiscard]] int started_count() const { return static_cast<int>(children_.size()); }

  [[gnu::cold]] void start_missing() {
    for (int index = started_count(); index < policy_.process_count(); ++index) {
      children_.push_back({child_process([this, index] { return run_child(index); })});
    }
  }

  /// Runs in the new process, and returns its exit status.
  [[gnu::cold]] int run_child(int index) {
    if (index < job_.size()) {
      export_launch(index, job_.size(), job_.name());
    }
    job_.run_rank(index, [&] { return policy_.connect(index); });
    exits_.mark_finished(index);
    return exits_.has_failed(index) ? 1 : 0;
  }

  /// Reaps the processes that have exited, and applies the policy to the others.
  [[gnu::cold]] scan_result scan() {
    scan_result found;
    for (int index = 0; index < started_count(); ++index) {
      child& each = children_[static_cast<std::size_t>(index)];
      if (each.is_reaped) {
        continue;
      }
      if (each.process.has_ended()) {
        each.is_reaped = true;
        reap(index, each.process.status());
        continue;
      }
      found.any_exiting |= exits_.has_finished(index);
      switch (policy_.action_for(index)) {
        case process_action::await:
          found.any_awaited = true;
          break;
        case process_action::kill:
          ::kill(each.process.pid(), SIGKILL);
          break;
        case process_action::ignore:
          break;
      }
    }
    return found;
  }

  /// Records a failure that the process could not report itself, and starts any replacement.
  [[gnu::cold]] void reap(int index, int status) {
    const bool had_reported = exits_.has_failed(index);
    const bool is_known = status != child_process::unknown_status;
    if (is_known ? status != 0 : !exits_.has_finished(index)) {
      exits_.record_failure(index,
                            make_failure(failure::category::backend, -1, {describe_exit(status)}));
    }
    policy_.on_exit(index, had_reported);
    start_missing();
  }

  /// The grace period starts with the first call after the job has failed.
  bool grace_has_expired() {
    const std::optional<seconds> grace = policy_.grace_period();
    if (!grace) {
      return false;
    }
    const clock::time_point now = clock::now();
    if (failed_at_ == clock::time_point{}) {
      failed_at_ = now;
    }
    return now - failed_at_ >= *grace;
  }

  spawned_job& job_;
  exit_status_table& exits_;
  Policy& policy_;
  std::vector<child> children_;
  clock::time_point failed_at_{};
};

}  // namespace hvcore::detail
