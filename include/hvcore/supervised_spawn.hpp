// spawn() for ranks that go on when one is lost.
#pragma once

#include <chrono>
#include <concepts>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include <hvcore/front/substitutes_bench.hpp>
#include <hvcore/spawn.hpp>
#include <hvcore/support/out_of_sight.hpp>

namespace hvcore {

/// A rank is lost if it dies, is left out by shrink(), or throws peer_error or timeout_error.
struct loss_policy {
  /// One more fails the job. At most 10,000.
  int max_losses = 1;

  /// Whether a new process is started for each. The survivors' shrink() takes it in behind them,
  /// and it then starts the function from the top with that communicator.
  bool replace = true;
};

namespace detail {

class newcomer {
 public:
  using seat = substitutes_bench::seat;

  /// Returns once the survivors have all agreed to keep the communicator.
  static communicator<shm_backend> join(seat& own, substitutes_bench& bench,
                                        const config& settings) {
    for (std::uint32_t seen = 0;;) {
      while (own.invitations == seen) {
        futex_wait(own.invitations, seen, std::chrono::hours(1));
      }
      seen = own.invitations;
      try {
        communicator<shm_backend> comm = accept(own, seen, bench, settings);
        auto expected = substitutes_bench::status::waiting;
        own.state.compare_exchange_strong(expected, substitutes_bench::status::playing);
        return comm;
      } catch (const error&) {  // NOLINT(bugprone-empty-catch): they will try again.
      }
    }
  }

 private:
  static communicator<shm_backend> accept(const seat& own, std::uint32_t invitation,
                                          substitutes_bench& bench, const config& settings) {
    shm_backend backend({own.rank, own.size, concat({own.job.load()}).str()},
                        shm::mapping_pool::create(), &bench);
    backend.form_team(watchdog(settings), [&] {
      if (own.invitations != invitation) {
        raise<error>({"the invitation is out of date"});
      }
    });
    communicator<shm_backend> comm(std::move(backend), settings, {.is_replacement = true});
    comm.barrier({.name = welcome});
    return comm;
  }
};

class supervisor {
 public:
  supervisor(int size, const spawn_options& options, const loss_policy& policy, rank_body work)
      : size_(size),
        options_(options),
        policy_(policy),
        work_(work),
        board_(size + policy.max_losses),
        bench_(static_cast<std::size_t>(size) + static_cast<std::size_t>(policy.max_losses)) {}

  void run() {
    for (int rank = 0; rank < size_; ++rank) {
      start(status::playing);
    }
    while (look_after_all() && (fatal_ < 0 || clock::now() - fatal_at_ < options_.grace)) {
      board_.sleep(board_.ended_count(), std::chrono::milliseconds(10));
    }
    children_.clear();
    if (fatal_ >= 0) {
      board_.raise_failure_of(fatal_);
    }
    if (!anyone_succeeded_) {
      board_.raise_first_failure();
    }
    // One that died after the last collective may have been saving the result.
    for (const int entry : dead_) {
      if (!bench_[static_cast<std::size_t>(entry)].was_missed) {
        board_.raise_failure_of(entry);
      }
    }
  }

 private:
  using status = substitutes_bench::status;

  void start(status first) {
    const std::size_t index = children_.size();
    bench_[index].state = first;
    children_.emplace_back([this, index] { return run_child(index); });
  }

  int run_child(std::size_t index) {
    const auto entry = static_cast<int>(index);
    bench_[index].pid = ::getpid();
    const auto connect = [&] {
      using local = communicator<shm_backend>;
      if (entry >= size_) {
        return new local(newcomer::join(bench_[index], bench_, options_.settings));
      }
      export_launch(entry, size_, job_);
      return new local(shm_backend({entry, size_, job_}, shm::mapping_pool::create(), &bench_),
                       options_.settings);
    };
    run_rank(connect, work_, board_, entry);
    board_.mark_ended(entry);
    return board_.has_failed(entry) ? 1 : 0;
  }

  /// Returns whether any process still has work to do.
  bool look_after_all() {
    bool anyone_plays = false;
    for (std::size_t index = 0; index < children_.size(); ++index) {
      const status state = bench_[index].state;
      if (state != status::ended && children_[index].has_ended()) {
        bury(index);
      } else if (state == status::dismissed) {
        ::kill(children_[index].pid(), SIGKILL);
      }
      anyone_plays = anyone_plays || bench_[index].state == status::playing;
    }
    return anyone_plays;
  }

  void bury(std::size_t index) {
    const auto entry = static_cast<int>(index);
    const bool has_reported = board_.has_failed(entry);
    record_exit(children_[index], board_, entry);
    if (!has_reported && board_.has_failed(entry) && bench_[index].state == status::playing) {
      dead_.push_back(entry);
    }
    if (!board_.has_failed(entry)) {
      anyone_succeeded_ = true;
    } else if ((has_reported && !board_.blames_another(entry)) || ++losses_ > policy_.max_losses) {
      fatal_at_ = fatal_ < 0 ? clock::now() : fatal_at_;
      fatal_ = fatal_ < 0 ? entry : fatal_;
    } else if (policy_.replace && fatal_ < 0) {
      start(status::waiting);
    }
    bench_[index].state = status::ended;
  }

  int size_;
  const spawn_options& options_;
  loss_policy policy_;
  rank_body work_;
  scoreboard board_;
  substitutes_bench bench_;
  std::string job_ = concat({"spawn-", random_token()}).str();
  std::deque<child_process> children_;  // Their destructors end any that remain.
  std::vector<int> dead_;
  int losses_ = 0;
  bool anyone_succeeded_ = false;
  int fatal_ = -1;
  clock::time_point fatal_at_{};
};

}  // namespace detail

/// As spawn() without a policy, but it returns if any rank succeeded and all that did not were
/// lost, and gone on without. In its errors, replacements are numbered on from `size`. Ranks must
/// be processes.
template <std::invocable<communicator<shm_backend>&> Work>
void spawn(int size, Work&& work, const spawn_options& options, const loss_policy& policy) {
  if (policy.max_losses < 0 || policy.max_losses > 10'000) {
    detail::raise<usage_error>({"max_losses is ", policy.max_losses, "; expected 0 to 10000"});
  }
  if (options.ranks != rank_kind::process) {
    detail::raise<usage_error>({"only ranks that are processes can be lost and replaced"});
  }
  detail::out_of_sight([&] {
    detail::check(shm_group{0, size, "spawn"});
    detail::check(options.settings);
    detail::supervisor(size, options, policy, detail::throwing_on_status(work)).run();
  });
}

}  // namespace hvcore
