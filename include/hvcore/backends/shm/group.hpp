#pragma once

#include <string>
#include <utility>

#include <hvcore/backends/launch.hpp>
#include <hvcore/limits.hpp>
#include <hvcore/platform/local_socket.hpp>

namespace hvcore {

/// Ranks on one host that belong together: same user, same `size`, same `job`.
struct shm_group {
  int rank = 0;
  int size = 1;
  std::string job{};  ///< Any text that no other group starting on this host uses.
};

namespace detail {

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

/// Hydra exports no job id, but the ranks of a host share the proxy at the far end of PMI_FD.
[[gnu::cold]] inline std::string hydra_proxy() {
  const variable socket("PMI_FD");
  const pid_t proxy =
      socket.is_set() ? peer_credentials(static_cast<int>(socket.as_count(0))).pid : -1;
  return proxy > 0 ? concat({"proxy ", proxy}).str() : "";
}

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
  if (found.job.empty() && found.by == launcher::hydra) {
    found.job = hydra_proxy();
  }
  check_job_is_named(found);
  return {found.rank, found.size, std::move(found.job)};
}

}  // namespace detail
}  // namespace hvcore
