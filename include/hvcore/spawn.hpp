// Starts the ranks of a job on this host from within the program, with no external launcher.
#pragma once

#include <concepts>
#include <cstdint>

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/config.hpp>
#include <hvcore/detail/launch/rank_body.hpp>

namespace hvcore {

/// Whether the ranks that spawn() starts are forked processes or threads of the calling process.
enum class rank_kind : std::uint8_t { process, thread };

/// The options of spawn().
struct spawn_options {
  /// Whether the ranks are processes or threads.
  rank_kind ranks = rank_kind::process;

  /// The settings of every rank's communicator.
  config settings{};

  /// After a process has failed, the others get this long to exit before they are killed. A rank
  /// that has left its communicator but not yet reported why gets ten times as long, unless a
  /// loss_policy is in use. Threads cannot be killed, so spawn() always waits for them.
  seconds grace{3};
};

namespace detail {

void spawn_ranks(int size, rank_body body, const spawn_options& options);

}  // namespace detail

/// Runs `work(communicator<shm_backend>&)` on `size` new ranks on this host, and returns when all
/// of them have succeeded. The caller is not one of the ranks. `work` returns void or an int.
///
/// A rank fails if it throws, dies or returns a nonzero int. spawn() then throws an hvcore::error
/// that names the first rank to fail and the reason. It throws usage_error if `size` is not between
/// 1 and max_shm_ranks, or if the settings are not valid. It leaves no process behind in any case.
///
/// Processes are forked. Each starts with a copy of the caller's memory, and the caller does not
/// see what they change. Call this before the program starts any thread, including OpenMP's, and
/// before it uses MPI or CUDA. If the ranks are threads, they all call the same `work` at once.
template <std::invocable<communicator<shm_backend>&> Work>
void spawn(int size, Work&& work, const spawn_options& options = {}) {
  detail::spawn_ranks(size, detail::with_exit_status(work), options);
}

}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/spawn.hpp>
#endif
