// Obtains a valid shm_group: reads one from the launcher's variables, or checks the user's.
#pragma once

#include <string>
#include <utility>

#include <hvcore/detail/bootstrap/launcher_environment.hpp>
#include <hvcore/detail/bootstrap/shm_group.hpp>
#include <hvcore/detail/os/local_socket.hpp>
#include <hvcore/limits.hpp>

namespace hvcore::detail {

/// Throws usage_error unless `group` describes a rank of a group that can form.
[[gnu::cold]] inline void check(const shm_group& group) {
  if (group.size < 1 || group.size > max_shm_ranks) {
    raise<usage_error>(
        {"a group on shared memory has 1 to ", max_shm_ranks, " ranks, not ", group.size});
  }
  if (group.rank < 0 || group.rank >= group.size) {
    raise<usage_error>({"rank ", group.rank, " is not in a group of ", group.size});
  }
  if (group.size > 1 && group.job.empty()) {
    raise<usage_error>(
        {"a group of ", group.size, " ranks needs a job name, to find each other by"});
  }
}

/// Returns a job name for ranks that MPICH's Hydra started, or an empty string. Hydra exports no
/// job id, but all ranks of a host are connected to the same proxy process through the socket
/// PMI_FD.
[[gnu::cold]] inline std::string hydra_proxy() {
  const variable socket("PMI_FD");
  const pid_t proxy =
      socket.is_set() ? peer_credentials(static_cast<int>(socket.as_count(0))).pid : -1;
  return proxy > 0 ? concat({"proxy ", proxy}) : "";
}

/// Returns the group that the launcher describes, or a group of one if there is no launcher. Throws
/// usage_error if the job spans several hosts, is too large or has no name.
[[gnu::cold]] inline shm_group group_from_environment() {
  launch found = launch_from_environment();
  if (found.spans_hosts) {
    raise<usage_error>({"the job has ", found.size, " ranks and ", found.hosts_variable, " is ",
                        variable(found.hosts_variable).value(),
                        ": shared memory serves one host, so use hierarchical_backend"});
  }
  if (found.size > max_shm_ranks) {
    raise<usage_error>(
        {found.size_variable, " is ", found.size, "; expected 1 to ", max_shm_ranks});
  }
  if (found.job.empty() && found.by == launcher::pmi) {
    found.job = hydra_proxy();
  }
  check_job_is_named(found);
  return {found.rank, found.size, std::move(found.job)};
}

}  // namespace hvcore::detail
