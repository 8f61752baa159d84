// Describes the launchers that hvcore knows, by the environment variables that they set.
// launcher_environment.hpp applies these tables for every backend, and docs/launchers.md repeats
// them for users.
#pragma once

#include <array>
#include <cstdint>

namespace hvcore::detail {

enum class launcher : std::uint8_t {
  none,
  hvcore,  ///< This is spawn(), hvrun, or the user's own script.
  torchrun,
  open_mpi,
  pmi,  ///< This is MPICH's or Intel MPI's Hydra, or another launcher with their interface.
  horovodrun,
  slurm,
};

/// The names of the variables that one kind of launcher sets. A name is null if it has no such
/// variable.
struct launcher_variables {
  launcher by;
  const char* rank;
  const char* size;
  const char* marker = nullptr;      ///< The row applies only if this variable is set.
  const char* local_size = nullptr;  ///< The number of ranks on this host.
  const char* host_count = nullptr;
  std::array<const char*, 3> job{};  ///< Together, their values are the job's name.
};

/// The first row whose rank and size are set describes the launch. Launchers can be nested, so the
/// innermost come first: torchrun may run under mpirun, and either of them under Slurm.
inline constexpr std::array<launcher_variables, 8> known_launchers{{
    {.by = launcher::hvcore, .rank = "HVCORE_RANK", .size = "HVCORE_SIZE"},
    // TORCHELASTIC_RESTART_COUNT is not part of the name, because each host has its own count.
    {.by = launcher::torchrun,
     .rank = "RANK",
     .size = "WORLD_SIZE",
     .marker = "TORCHELASTIC_RUN_ID",
     .local_size = "LOCAL_WORLD_SIZE",
     .job = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}},
    {.by = launcher::open_mpi,
     .rank = "OMPI_COMM_WORLD_RANK",
     .size = "OMPI_COMM_WORLD_SIZE",
     .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
     .job = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"}},
    {.by = launcher::pmi,
     .rank = "PMI_RANK",
     .size = "PMI_SIZE",
     .marker = "MPI_LOCALNRANKS",
     .local_size = "MPI_LOCALNRANKS",
     .job = {"PMI_JOBID"}},
    {.by = launcher::pmi,
     .rank = "PMI_RANK",
     .size = "PMI_SIZE",
     .local_size = "PMI_LOCAL_SIZE",
     .job = {"PMI_JOBID"}},
    // Without torchrun's marker, these may describe containers in which mpirun starts the ranks.
    {.by = launcher::torchrun,
     .rank = "RANK",
     .size = "WORLD_SIZE",
     .local_size = "LOCAL_WORLD_SIZE",
     .job = {"MASTER_ADDR", "MASTER_PORT"}},
    {.by = launcher::horovodrun,
     .rank = "HOROVOD_RANK",
     .size = "HOROVOD_SIZE",
     .local_size = "HOROVOD_LOCAL_SIZE",
     .job = {"HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"}},
    // A batch script has a rank and a size too, but it is one process and has no job step.
    {.by = launcher::slurm,
     .rank = "SLURM_PROCID",
     .size = "SLURM_STEP_NUM_TASKS",
     .marker = "SLURM_STEP_ID",
     .host_count = "SLURM_STEP_NUM_NODES",
     .job = {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}};

/// What says that a process is a job of its own. Each value is stronger than the one before.
enum class solitude : std::uint8_t {
  assumed,   ///< No launcher's variables are set.
  observed,  ///< Slurm or MPI knows the process, and has given it no peers.
  declared,  ///< A variable such as WORLD_SIZE is 1.
};

/// A variable that shows that a process may have peers, but does not say enough to join them.
struct sign_of_peers {
  const char* name;

  /// The values, separated by spaces, that a job of one process can have. Null stands for all.
  const char* harmless;

  /// Even those values are harmless only with at least this much evidence.
  solitude needs = solitude::assumed;
};

inline constexpr std::array<sign_of_peers, 21> signs_of_peers{{
    {"HVCORE_JOB", nullptr, solitude::observed},
    {"HVCORE_ADDRESS", nullptr, solitude::observed},
    {"HVCORE_RENDEZVOUS_DIR", nullptr, solitude::observed},
    {"LOCAL_RANK", "0", solitude::observed},
    {"PMI_ID", "0", solitude::observed},
    {"PMIX_RANK", "0", solitude::observed},
    {"PALS_RANKID", "0", solitude::observed},           // HPE's mpiexec
    {"ALPS_APP_PE", "0", solitude::observed},           // Cray's aprun
    {"LSF_PM_TASKID", "1", solitude::declared},         // LSF's blaunch
    {"JOB_COMPLETION_INDEX", "0", solitude::declared},  // An indexed job of Kubernetes
    {"LOCAL_WORLD_SIZE", "1"},
    {"HOROVOD_LOCAL_SIZE", "1"},
    {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"},
    {"MV2_COMM_WORLD_SIZE", "1"},  // MVAPICH's mpirun_rsh
    {"JSM_NAMESPACE_SIZE", "1"},   // LSF's jsrun
    {"FLUX_JOB_SIZE", "1"},
    {"PET_NNODES", "1 1:1"},  // Kubeflow Trainer, if it does not run torchrun
    {"AWS_BATCH_JOB_NUM_NODES", "1"},
    {"NODE_RANK", "0"},
    {"SLURM_PROCID", "0"},  // A container may have been given only some of Slurm's variables.
    {"PBS_VNODENUM", "0"},  // Torque's pbsdsh; the batch script itself has 0
}};

}  // namespace hvcore::detail
