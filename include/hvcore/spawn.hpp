#pragma once

#include <sys/wait.h>

#include <chrono>
#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <type_traits>

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/front/scoreboard.hpp>
#include <hvcore/platform/child_process.hpp>
#include <hvcore/platform/thread.hpp>
#include <hvcore/support/function_ref.hpp>
#include <hvcore/support/lean_vector.hpp>
#include <hvcore/support/owned.hpp>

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
  using body = function_ref<void(communicator<shm_backend>&)>;

  [[gnu::cold]] spawner(int size, const spawn_options& options, body work)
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
  [[gnu::cold]] void run_rank(int rank) noexcept {
    // Outlives the handler, so that the failure is on record before the other ranks can follow it.
    owned<communicator<shm_backend>> comm;
    try {
      comm = owned(new communicator<shm_backend>(shm_backend({rank, size_, job_}, pool_),
                                                 options_.settings));
      work_(*comm);
    } catch (...) {
      const failure cause = failure::current();
      board_.record(rank, cause);
      if (comm) {
        comm->shutdown(cause.what);
      }
    }
  }

  [[gnu::cold]] void run_threads() {
    lean_vector<joining_thread> threads;
    for (int rank = 0; rank < size_; ++rank) {
      threads.push_back(joining_thread([this, rank] {
        const shm_group own{rank, size_, job_};
        group_of_this_thread = &own;
        run_rank(rank);
        group_of_this_thread = nullptr;
      }));
    }
  }

  [[gnu::cold]] int run_child(int rank) {
    // As under a launcher, a communicator that the rank makes by itself finds the same group.
    // NOLINTBEGIN(concurrency-mt-unsafe): a forked child has one thread.
    ::setenv("HVCORE_RANK", concat({rank}).str().c_str(), 1);
    ::setenv("HVCORE_SIZE", concat({size_}).str().c_str(), 1);
    ::setenv("HVCORE_JOB", job_.c_str(), 1);
    // NOLINTEND(concurrency-mt-unsafe)
    run_rank(rank);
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
      const bool is_known = child.status() != child_process::unknown_status;
      if (is_known ? child.status() != 0 : !board_.has_ended(rank)) {
        board_.record(
            rank, make_failure(failure::category::backend, -1, {describe_exit(child.status())}));
      }
    }
    return ended;
  }

  [[gnu::cold]] static text describe_exit(int status) {
    if (status == child_process::unknown_status) {
      return "it ended in the middle of its work";
    }
    if (WIFSIGNALED(status)) {
      const char* name = ::strsignal(WTERMSIG(status));  // NOLINT(concurrency-mt-unsafe)
      return concat({"it was killed by signal ", WTERMSIG(status), " (", name, ")"});
    }
    return concat({"it exited with status ", WEXITSTATUS(status)});
  }

  int size_;
  const spawn_options& options_;
  body work_;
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
  using result = std::invoke_result_t<Work&, communicator<shm_backend>&>;
  static_assert(std::is_void_v<result> || std::same_as<result, int>,
                "hvcore: a spawned function returns void or an exit status");
  detail::check(shm_group{0, size, "spawn"});
  detail::check(options.settings);
  detail::spawner(size, options, [&](communicator<shm_backend>& comm) {
    if constexpr (std::is_void_v<result>) {
      work(comm);
    } else if (const int status = work(comm); status != 0) {
      detail::raise<error>({"it returned status ", status});
    }
  }).run();
}

}  // namespace hvcore
