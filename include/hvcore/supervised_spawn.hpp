// The form of spawn() for elastic jobs, whose ranks go on when one of them is lost.
#pragma once

#include <concepts>

#include <hvcore/detail/launch/rank_body.hpp>
#include <hvcore/spawn.hpp>

namespace hvcore {

/// Says how many lost ranks a job tolerates, and whether they are replaced. A rank is lost if it
/// dies, if the others leave it out in shrink(), or if it throws peer_error or timeout_error.
struct loss_policy {
  /// The job fails if more ranks than this are lost. The value must be between 0 and 10,000.
  int max_losses = 1;

  /// Whether a new process is started for each lost rank. The survivors' shrink() adds it to their
  /// communicator, after their own ranks. It then runs the function from the beginning.
  bool replace = true;
};

namespace detail {

void spawn_elastic_ranks(int size, rank_body body, const spawn_options& options,
                         const loss_policy& policy);

}  // namespace detail

/// Runs `work` as spawn() does without a policy, but lets the job survive lost ranks.
///
/// It returns if at least one rank succeeded, every rank that did not succeed was lost, and the
/// survivors called shrink() after each death. Otherwise it throws the error of the rank that made
/// the job fail. In such errors, replacements are numbered from `size` upwards.
///
/// Throws usage_error if the ranks are not processes, or if `policy.max_losses` is out of range.
template <std::invocable<communicator<shm_backend>&> Work>
void spawn(int size, Work&& work, const spawn_options& options, const loss_policy& policy) {
  detail::spawn_elastic_ranks(size, detail::with_exit_status(work), options, policy);
}

}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/supervised_spawn.hpp>
#endif
