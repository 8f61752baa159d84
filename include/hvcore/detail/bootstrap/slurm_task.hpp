// Tells the tasks of a Slurm job step from processes that have merely inherited its variables.
#pragma once

#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <string>
#include <string_view>

#include <hvcore/detail/os/file.hpp>
#include <hvcore/detail/support/environment.hpp>

namespace hvcore::detail::slurm {

/// Returns a field of the kernel's status of the process that Slurm started, or nothing.
[[gnu::cold]] inline std::string status_of_task(std::string_view field) {
  const std::string status =
      read_small_file(concat({"/proc/", variable("SLURM_TASK_PID").as_count(0), "/status"}));
  const std::string label = concat({"\n", field, ":\t"});
  const std::size_t at = status.find(label);
  const std::string_view rest =
      std::string_view(status).substr(at == std::string::npos ? status.size() : at + label.size());
  return concat({rest.substr(0, rest.find('\n'))});
}

/// Returns whether this process was typed into the shell of `srun --pty`. SLURM_PTY_PORT alone
/// proves nothing, because later steps inherit it. But Slurm makes the task that has the terminal a
/// session leader. If that task is an interactive shell, it ignores SIGTTOU, and gives each command
/// a process group of its own.
[[gnu::cold]] inline bool is_typed_into_shell() {
  if (!variable("SLURM_PTY_PORT").is_set() || !variable("SLURM_PROCID").is_one_of("0")) {
    return false;
  }
  const auto task = static_cast<pid_t>(variable("SLURM_TASK_PID").as_count(0));
  const unsigned long ignored = std::strtoul(status_of_task("SigIgn").c_str(), nullptr, 16);
  return ::getsid(task) == task && ::getpgrp() != task && (ignored >> (SIGTTOU - 1) & 1) != 0;
}

/// Returns whether this process belongs to a batch script. If a task has submitted that script, the
/// variables of the task's step are still set. But the script's parent is a daemon whose title is
/// "slurmstepd: [JOB.batch]".
[[gnu::cold]] inline bool is_in_batch_script() {
  const std::string title = read_small_file(concat({"/proc/", status_of_task("PPid"), "/cmdline"}));
  return title.starts_with("slurmstepd") && title.find(".batch]") != std::string::npos;
}

/// Returns whether the PMI variables come from one of srun's MPI plugins. Slurm's own variables
/// then describe the same launch, and say more about it.
[[gnu::cold]] inline bool has_set_pmi_variables() {
  return variable("SLURM_STEP_ID").is_set() && variable("PMI_JOBID").is_set() &&
         !variable("MPI_LOCALNRANKS").is_set();
}

}  // namespace hvcore::detail::slurm
