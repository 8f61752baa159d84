// Running one of the ranks that spawn() starts.
#pragma once

#include <sys/wait.h>

#include <concepts>
#include <cstdlib>
#include <cstring>
#include <string>
#include <type_traits>

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/front/scoreboard.hpp>
#include <hvcore/platform/child_process.hpp>

namespace hvcore::detail {

using rank_body = function_ref<void(communicator<shm_backend>&)>;

template <class Work>
auto throwing_on_status(Work& work) {
  using result = std::invoke_result_t<Work&, communicator<shm_backend>&>;
  static_assert(std::is_void_v<result> || std::same_as<result, int>,
                "hvcore: a spawned function returns void or an exit status");
  return [&work](communicator<shm_backend>& comm) {
    if constexpr (std::is_void_v<result>) {
      work(comm);
    } else if (const int status = work(comm); status != 0) {
      raise<error>({"it returned status ", status});
    }
  };
}

/// `connect()` returns a new communicator.
[[gnu::cold]] inline void run_rank(function_ref<communicator<shm_backend>*()> connect,
                                   rank_body work, scoreboard& board, int entry) noexcept {
  // Outlives the handler, so that the failure is on record before the other ranks can follow it.
  owned<communicator<shm_backend>> comm;
  try {
    comm = owned(connect());
    work(*comm);
  } catch (...) {
    const failure cause = failure::current();
    board.record(entry, cause);
    if (comm) {
      comm->shutdown(cause.what);
    }
  }
}

/// As under a launcher, a communicator that a forked rank makes by itself finds the same group.
[[gnu::cold]] inline void export_launch(int rank, int size, const std::string& job) {
  // NOLINTBEGIN(concurrency-mt-unsafe): a forked child has one thread.
  ::setenv("HVCORE_RANK", concat({rank}).str().c_str(), 1);
  ::setenv("HVCORE_SIZE", concat({size}).str().c_str(), 1);
  ::setenv("HVCORE_JOB", job.c_str(), 1);
  // NOLINTEND(concurrency-mt-unsafe)
}

[[gnu::cold]] inline text describe_exit(int status) {
  if (status == child_process::unknown_status) {
    return "it ended in the middle of its work";
  }
  if (WIFSIGNALED(status)) {
    const char* name = ::strsignal(WTERMSIG(status));  // NOLINT(concurrency-mt-unsafe)
    return concat({"it was killed by signal ", WTERMSIG(status), " (", name, ")"});
  }
  return concat({"it exited with status ", WEXITSTATUS(status)});
}

/// For a child that has ended: puts a failure on record that it could not report itself.
[[gnu::cold]] inline void record_exit(const child_process& child, scoreboard& board, int entry) {
  const bool is_known = child.status() != child_process::unknown_status;
  if (is_known ? child.status() != 0 : !board.has_ended(entry)) {
    board.record(entry,
                 make_failure(failure::category::backend, -1, {describe_exit(child.status())}));
  }
}

}  // namespace hvcore::detail
