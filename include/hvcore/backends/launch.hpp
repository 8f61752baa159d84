// Which job a process belongs to, according to whatever started it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>

#include <hvcore/error.hpp>
#include <hvcore/support/environment.hpp>

namespace hvcore::detail {

enum class launcher : std::uint8_t { none, hvcore, torchrun, open_mpi, hydra, slurm };

struct [[gnu::visibility("default")]] launch {
  launcher by = launcher::none;
  int rank = 0;
  int size = 1;
  std::string job{};
  const char* size_variable = "";
  const char* hosts_variable = nullptr;  ///< The one that tells of several hosts or one, if any.
  bool spans_hosts = false;
};

/// Of a rank that is a thread, which has no environment of its own. Shared libraries that hide
/// their symbols must still see the same one.
[[gnu::visibility("default")]] inline thread_local const launch* launch_of_this_thread = nullptr;

/// The variables that one kind of launcher sets.
struct launch_variables {
  launcher by;
  const char* rank;
  const char* size;
  const char* local_size;  ///< Null if there is none.
  std::initializer_list<const char*> job;
};

/// Fills `found` and returns true if that launcher started this process.
[[gnu::cold]] inline bool read_launch(const launch_variables& names, launch& found) {
  constexpr std::size_t most_ranks = 1 << 24;
  const variable rank(names.rank);
  const variable size(names.size);
  if (!rank.is_set() && !size.is_set()) {
    return false;
  }
  if (!rank.is_set() || !size.is_set()) {
    raise<usage_error>({rank.is_set() ? names.rank : names.size, " is set but ",
                        rank.is_set() ? names.size : names.rank, " is not; set both or neither"});
  }
  const std::size_t ranks = size.as_count(0);
  if (ranks < 1 || ranks > most_ranks) {
    raise<usage_error>({names.size, " is ", ranks, "; expected 1 to ", most_ranks});
  }
  if (rank.as_count(0) >= ranks) {
    raise<usage_error>({names.rank, " is ", rank.value(), " but ", names.size, " is ", ranks,
                        "; ranks count from 0"});
  }
  found.by = names.by;
  found.rank = static_cast<int>(rank.as_count(0));
  found.size = static_cast<int>(ranks);
  found.size_variable = names.size;
  if (names.local_size != nullptr && variable(names.local_size).is_set()) {
    found.hosts_variable = names.local_size;
    found.spans_hosts = variable(names.local_size).as_count(0) != ranks;
  }
  text job = variable("HVCORE_JOB").value();
  const bool is_named = !job.empty();
  for (const char* name : names.job) {
    if (const variable part(name); part.is_set() && !is_named) {
      job.append({name, "=", part.value(), " "});
    }
  }
  found.job = job.str();
  return true;
}

[[gnu::cold]] inline bool read_slurm_launch(launch& found) {
  // A batch script has a rank and a size too, but it is one process and has no step.
  if (!variable("SLURM_STEP_ID").is_set() || variable("SLURM_PTY_PORT").is_set()) {
    return false;
  }
  const char* size = variable("SLURM_STEP_NUM_TASKS").or_else("SLURM_NTASKS").name();
  if (!read_launch(
          {launcher::slurm, "SLURM_PROCID", size, nullptr, {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
          found)) {
    return false;
  }
  found.hosts_variable = "SLURM_STEP_NUM_NODES";
  found.spans_hosts = variable(found.hosts_variable).as_count(1) != 1;
  return true;
}

/// A job of one if nothing describes a launch; usage_error if something describes half of one.
[[gnu::cold]] inline launch launch_from_environment() {
  if (launch_of_this_thread != nullptr) {
    return *launch_of_this_thread;
  }
  launch found;
  const auto read_torchrun = [&] {
    return read_launch(
        {launcher::torchrun,
         "RANK",
         "WORLD_SIZE",
         "LOCAL_WORLD_SIZE",
         {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
        found);
  };
  // Innermost launcher first: torchrun may run under mpirun, and either of them under Slurm.
  // Without torchrun itself, RANK and WORLD_SIZE may describe containers that mpirun then fills.
  const bool is_launched =
      read_launch({launcher::hvcore, "HVCORE_RANK", "HVCORE_SIZE", nullptr, {}}, found) ||
      (variable("TORCHELASTIC_RUN_ID").is_set() && read_torchrun()) ||
      read_launch({launcher::open_mpi,
                   "OMPI_COMM_WORLD_RANK",
                   "OMPI_COMM_WORLD_SIZE",
                   "OMPI_COMM_WORLD_LOCAL_SIZE",
                   {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"}},
                  found) ||
      read_launch({launcher::hydra, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {"PMI_JOBID"}},
                  found) ||
      read_torchrun() || read_slurm_launch(found);
  for (const char* name : {"HVCORE_JOB", "HVCORE_ADDRESS", "HVCORE_RENDEZVOUS_DIR", "PMI_ID",
                           "PMIX_RANK", "LOCAL_RANK"}) {
    if (!is_launched && variable(name).is_set()) {
      raise<usage_error>({name, " is set, but nothing gives this process a rank and a size; ",
                          "set HVCORE_RANK and HVCORE_SIZE"});
    }
  }
  return found;
}

/// For a backend whose ranks find each other by the job's name.
[[gnu::cold]] inline void check_job_is_named(const launch& found) {
  if (found.job.empty() && found.size > 1) {
    raise<usage_error>({found.size_variable, " is ", found.size,
                        " but HVCORE_JOB is not set; give it the same value on every rank of this "
                        "job, and a different one for other jobs"});
  }
}

}  // namespace hvcore::detail
