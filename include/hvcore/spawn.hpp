#pragma once

#include <chrono>
#include <concepts>
#include <cstdint>
#include <memory>
#include <string>

#include <hvcore/front/local_rank.hpp>
#include <hvcore/platform/thread.hpp>
#include <hvcore/support/lean_vector.hpp>
#include <hvcore/support/out_of_sight.hpp>

namespace hvcore {

enum class rank_kind : std::uint8_t { process, thread };

struct spawn_options {
  rank_kind ranks = rank_kind::process;

  /// The settings of every rank's communicator.
  config settings{};

  /// How long the other processes get to end by themselves after one has failed. Threads cannot be
  /// stopped, so they are always waited for.
  seconds grace{3};
};

namespace detail {

class spawner {
 public:
  [[gnu::cold]] spawner(int size, const spawn_options& options, rank_body work)
      : size_(size), options_(options), work_(work), board_(size) {}

  [[gnu::cold]] void run() {
    if (options_.ranks == rank_kind::thread) {
      run_threads();
    } else {
      run_processes();
    }
    board_.raise_first_failure();
  }

 private:
  [[gnu::cold]] void play(int rank) {
    const auto connect = [&] {
      return new communicator<shm_backend>(shm_backend({rank, size_, job_}, pool_),
                                           options_.settings);
    };
    run_rank(connect, work_, board_, rank);
  }

  [[gnu::cold]] void run_threads() {
    lean_vector<joining_thread> threads;
    for (int rank = 0; rank < size_; ++rank) {
      threads.push_back(joining_thread([this, rank] {
        const launch own{launcher::hvcore, rank, size_, job_};
        launch_of_this_thread = &own;
        play(rank);
        launch_of_this_thread = nullptr;
      }));
    }
  }

  [[gnu::cold]] int run_child(int rank) {
    export_launch(rank, size_, job_);
    play(rank);
    board_.mark_ended(rank);
    return board_.has_failed(rank) ? 1 : 0;
  }

  [[gnu::cold]] void run_processes() {
    lean_vector<child_process> children;  // Their destructors end any that remain.
    children.reserve(static_cast<std::size_t>(size_));
    for (int rank = 0; rank < size_; ++rank) {
      children.push_back(child_process([this, rank] { return run_child(rank); }));
    }
    clock::time_point last_all_well = clock::now();
    do {
      const std::uint32_t ended = board_.ended_count();
      if (reap(children) == size_) {
        return;
      }
      if (!board_.anyone_failed()) {
        last_all_well = clock::now();
      }
      // A rank that is killed cannot wake this process, nor can one that is on its way out.
      board_.sleep(ended, std::chrono::milliseconds(leaving_ ? 1 : 100));
    } while (!board_.anyone_failed() ||
             clock::now() - last_all_well < options_.grace * (board_.awaits_a_reason() ? 10 : 1));
  }

  /// Returns how many children have ended.
  [[gnu::cold]] int reap(lean_vector<child_process>& children) {
    int ended = 0;
    leaving_ = false;
    for (int rank = 0; rank < size_; ++rank) {
      child_process& child = children[static_cast<std::size_t>(rank)];
      if (!child.has_ended()) {
        leaving_ = leaving_ || board_.has_ended(rank);
        continue;
      }
      ++ended;
      record_exit(child, board_, rank);
    }
    return ended;
  }

  int size_;
  const spawn_options& options_;
  rank_body work_;
  scoreboard board_;
  std::string job_ = concat({"spawn-", random_token()}).str();
  std::shared_ptr<shm::mapping_pool> pool_ = shm::mapping_pool::create();
  bool leaving_ = false;
};

}  // namespace detail

/// Runs `work(communicator<shm_backend>&)` on `size` new ranks on this host, and returns when all
/// have succeeded. Otherwise it throws an hvcore::error that names the first to fail and why.
/// A rank fails by throwing, by dying, or by returning a nonzero int. No process is left behind.
///
/// Processes are forked, so they start with a copy of the caller's memory, and what they change
/// stays with them. Call this before starting threads, OpenMP's included, or using MPI or CUDA.
template <std::invocable<communicator<shm_backend>&> Work>
void spawn(int size, Work&& work, const spawn_options& options = {}) {
  detail::out_of_sight([&] {
    detail::check(shm_group{0, size, "spawn"});
    detail::check(options.settings);
    detail::spawner(size, options, detail::throwing_on_status(work)).run();
  });
}

}  // namespace hvcore
