// Which group a process belongs to, according to whatever started it.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <initializer_list>
#include <string>

#include <hvcore/error.hpp>
#include <hvcore/limits.hpp>
#include <hvcore/platform/local_socket.hpp>
#include <hvcore/support/environment.hpp>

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

/// Of a rank that is a thread, which has no environment of its own.
inline thread_local const shm_group* group_of_this_thread = nullptr;

/// The variables that one kind of launcher sets.
struct launcher {
  const char* rank;
  const char* size;
  const char* local_size;  ///< Null if there is none.
  std::initializer_list<const char*> job;
};

/// Hydra exports no job id, but the ranks of a host share the proxy at the far end of PMI_FD.
[[gnu::cold]] inline std::string hydra_proxy() {
  const variable socket("PMI_FD");
  const pid_t proxy =
      socket.is_set() ? peer_credentials(static_cast<int>(socket.as_count(0))).pid : -1;
  return proxy > 0 ? concat({"proxy ", proxy}).str() : "";
}

[[gnu::cold]] inline std::string job_of(const launcher& kind) {
  std::string job(variable("HVCORE_JOB").value());
  if (job.empty()) {
    for (const char* name : kind.job) {
      const variable part(name);
      job += part.is_set() ? concat({name, "=", part.value(), " "}) : "";
    }
  }
  return job;
}

/// Fills `group` and returns true if `kind` started this process.
[[gnu::cold]] inline bool read_launch(const launcher& kind, shm_group& group) {
  const variable rank(kind.rank);
  const variable size(kind.size);
  if (!rank.is_set() && !size.is_set()) {
    return false;
  }
  if (!rank.is_set() || !size.is_set()) {
    raise<usage_error>({rank.is_set() ? kind.rank : kind.size, " is set but ",
                        rank.is_set() ? kind.size : kind.rank, " is not; set both or neither"});
  }
  const std::size_t ranks = size.as_count(0);
  if (kind.local_size != nullptr && variable(kind.local_size).as_count(ranks) != ranks) {
    raise<usage_error>({"the job has ", ranks, " ranks but ", kind.local_size, " is ",
                        variable(kind.local_size).value(),
                        ": shared memory serves one host, so use mpi_backend"});
  }
  if (ranks < 1 || ranks > max_shm_ranks) {
    raise<usage_error>({kind.size, " is ", ranks, "; expected 1 to ", max_shm_ranks});
  }
  if (rank.as_count(0) >= ranks) {
    raise<usage_error>({kind.rank, " is ", rank.value(), " but ", kind.size, " is ", ranks,
                        "; ranks count from 0"});
  }
  group = {static_cast<int>(rank.as_count(0)), static_cast<int>(ranks), job_of(kind)};
  if (group.job.empty() && std::string_view(kind.rank) == "PMI_RANK") {
    group.job = hydra_proxy();
  }
  if (group.job.empty() && ranks > 1) {
    raise<usage_error>({kind.size, " is ", ranks, " but HVCORE_JOB is not set; give it the same ",
                        "value on every rank of this job, and a different one for other jobs"});
  }
  return true;
}

[[gnu::cold]] inline bool read_slurm_launch(shm_group& group) {
  // A batch script has a rank and a size too, but it is one process and has no step.
  if (!variable("SLURM_STEP_ID").is_set() || variable("SLURM_PTY_PORT").is_set()) {
    return false;
  }
  if (variable("SLURM_STEP_NUM_NODES").as_count(1) != 1) {
    raise<usage_error>(
        {"SLURM_STEP_NUM_NODES is not 1: shared memory serves one host, so use ", "mpi_backend"});
  }
  const char* size = variable("SLURM_STEP_NUM_TASKS").or_else("SLURM_NTASKS").name();
  return read_launch({"SLURM_PROCID", size, nullptr, {"SLURM_JOB_ID", "SLURM_STEP_ID"}}, group);
}

/// A group of one if nothing describes a launch; usage_error if something describes half of one.
[[gnu::cold]] inline shm_group group_from_environment() {
  if (group_of_this_thread != nullptr) {
    return *group_of_this_thread;
  }
  shm_group group;
  const auto read_torchrun = [&] {
    return read_launch(
        {"RANK",
         "WORLD_SIZE",
         "LOCAL_WORLD_SIZE",
         {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
        group);
  };
  // Innermost launcher first: torchrun may run under mpirun, and either of them under Slurm.
  // Without torchrun itself, RANK and WORLD_SIZE may describe containers that mpirun then fills.
  const bool found =
      read_launch({"HVCORE_RANK", "HVCORE_SIZE", nullptr, {}}, group) ||
      (variable("TORCHELASTIC_RUN_ID").is_set() && read_torchrun()) ||
      read_launch({"OMPI_COMM_WORLD_RANK",
                   "OMPI_COMM_WORLD_SIZE",
                   "OMPI_COMM_WORLD_LOCAL_SIZE",
                   {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"}},
                  group) ||
      read_launch({"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {"PMI_JOBID"}}, group) ||
      read_torchrun() || read_slurm_launch(group);
  if (!found) {
    for (const char* name : {"HVCORE_JOB", "PMI_ID", "PMIX_RANK", "LOCAL_RANK"}) {
      if (variable(name).is_set()) {
        raise<usage_error>({name, " is set, but nothing gives this process a rank and a size; ",
                            "set HVCORE_RANK and HVCORE_SIZE"});
      }
    }
  }
  return group;
}

}  // namespace detail
}  // namespace hvcore
