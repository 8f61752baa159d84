// Reads a process's rank, the size of its job and the job's name from the environment variables of
// whichever launcher started it. A process that may have peers, but cannot find out enough to join
// them, gets an error. It would otherwise train alone and report success.
#pragma once

#include <cstddef>
#include <string>

#include <hvcore/detail/bootstrap/growth_environment.hpp>
#include <hvcore/detail/bootstrap/launchers.hpp>
#include <hvcore/detail/bootstrap/slurm_task.hpp>
#include <hvcore/detail/support/environment.hpp>
#include <hvcore/error.hpp>

namespace hvcore::detail {

/// What the launcher says about this rank and its job.
struct [[gnu::visibility("default")]] launch {
  launcher by = launcher::none;
  int rank = 0;
  int size = 1;
  std::string job{};

  /// The name of the variable that gave `size`, for error messages.
  const char* size_variable = "";

  /// The name of the variable that gave `spans_hosts`, or null if the launcher does not say.
  const char* hosts_variable = nullptr;
  bool spans_hosts = false;
};

/// Replaces the environment for a rank that is a thread, since a thread has none of its own. The
/// variable is exported, so that shared libraries that hide their symbols still see the same one.
[[gnu::visibility("default")]] inline thread_local const launch* launch_of_this_thread = nullptr;

inline constexpr const char* how_to_run_alone =
    "To run this process alone, set HVCORE_RANK=0 and HVCORE_SIZE=1.";

/// Returns what the variable contributes to the name of a job.
[[gnu::cold]] inline std::string job_name_part(const char* name) {
  const variable part(name);
  return part.is_set() ? concat({name, "=", part.value(), " "}) : "";
}

/// The environment, as seen through one row of known_launchers.
class launcher_reader {
 public:
  [[gnu::cold]] explicit launcher_reader(const launcher_variables& names)
      : names_(names), rank_(names.rank), size_(names.size) {
    if (names.by == launcher::slurm) {
      size_ = size_.or_else("SLURM_NTASKS");
    }
  }

  /// Returns whether the launcher's rank and size are both set, and are meant for this process.
  [[nodiscard]] bool is_complete() const { return rank_.is_set() && size_.is_set() && applies(); }

  /// Throws usage_error if the variables are invalid. They must be complete.
  [[nodiscard, gnu::cold]] launch read() const {
    constexpr std::size_t most_ranks = 1 << 24;
    const std::size_t ranks = size_.as_count(0);
    if (ranks < 1 || ranks > most_ranks) {
      raise<usage_error>({size_.name(), " is ", ranks, "; expected 1 to ", most_ranks});
    }
    if (rank_.as_count(0) >= ranks) {
      raise<usage_error>({rank_.name(), " is ", rank_.value(), " but ", size_.name(), " is ", ranks,
                          "; ranks count from 0"});
    }
    launch found{names_.by, static_cast<int>(rank_.as_count(0)), static_cast<int>(ranks),
                 job_name(), size_.name()};
    if (names_.host_count != nullptr) {
      found.hosts_variable = names_.host_count;
      found.spans_hosts = variable(names_.host_count).as_count(1) != 1;
    } else if (names_.local_size != nullptr && variable(names_.local_size).is_set()) {
      found.hosts_variable = names_.local_size;
      found.spans_hosts = variable(names_.local_size).as_count(0) != ranks;
    }
    return found;
  }

  /// Throws usage_error if only one of the rank and the size is set, unless that one repeats what
  /// `known` says. Batch scripts often export WORLD_SIZE, and leave the rank to Slurm.
  [[gnu::cold]] void check_incomplete(const launch* known) const {
    if (rank_.is_set() == size_.is_set() || !applies()) {
      return;
    }
    const variable& given = rank_.is_set() ? rank_ : size_;
    if (known == nullptr ||
        given.as_count(0) != static_cast<std::size_t>(rank_.is_set() ? known->rank : known->size)) {
      raise<usage_error>({given.name(), " is set but ", rank_.is_set() ? names_.size : names_.rank,
                          " is not; set both or neither"});
    }
  }

 private:
  [[nodiscard, gnu::cold]] bool applies() const {
    if (names_.marker != nullptr && !variable(names_.marker).is_set()) {
      return false;
    }
    if (names_.by == launcher::slurm) {
      return !slurm::is_typed_into_shell() && !slurm::is_in_batch_script();
    }
    return names_.by != launcher::pmi || !slurm::has_set_pmi_variables();
  }

  [[nodiscard, gnu::cold]] std::string job_name() const {
    const variable given("HVCORE_JOB");
    std::string job = concat({given.value()});
    for (const char* name : names_.job) {
      if (name != nullptr && !given.is_set()) {
        append(job, {job_name_part(name)});
      }
    }
    return job;
  }

  const launcher_variables& names_;
  variable rank_;
  variable size_;
};

[[noreturn, gnu::cold]] inline void raise_sign_of_peers(const char* name) {
  raise<usage_error>({name, " is set, but nothing gives this process a rank among its peers; set ",
                      "HVCORE_RANK and HVCORE_SIZE, and HVCORE_JOB to a name for the job. ",
                      how_to_run_alone});
}

/// Throws usage_error if a variable shows that this process may have peers, despite `evidence`.
[[gnu::cold]] inline void check_no_sign_of_peers(solitude evidence) {
  for (const sign_of_peers& sign : signs_of_peers) {
    const variable given(sign.name);
    const bool is_harmless =
        evidence >= sign.needs && (sign.harmless == nullptr || given.is_one_of(sign.harmless));
    if (given.is_set() && !is_harmless) {
      raise_sign_of_peers(sign.name);
    }
  }
  if (const variable tasks("SLURM_STEP_NUM_TASKS");
      tasks.as_count(1) > 1 && !variable("SLURM_STEP_ID").is_set()) {
    raise_sign_of_peers(tasks.name());
  }
}

/// Throws usage_error if `found`, a job of one rank that `row` describes, hides a job of several.
/// Anyone may export variables such as WORLD_SIZE, so they may be left over from something else. A
/// launcher that has a marker or a name of its own is believed.
[[gnu::cold]] inline void check_hides_no_job(const launch& found, const launcher_variables* row) {
  if (row->marker != nullptr || row->by == launcher::hvcore || row->by == launcher::open_mpi) {
    return;
  }
  for (++row; row != known_launchers.end(); ++row) {
    const launcher_reader outer(*row);
    if (const launch hidden = outer.is_complete() ? outer.read() : launch(); hidden.size > 1) {
      raise<usage_error>({found.size_variable, " is 1 but ", hidden.size_variable, " is ",
                          hidden.size, "; unset the one that is wrong. ", how_to_run_alone});
    }
    outer.check_incomplete(&found);
  }
  check_no_sign_of_peers(solitude::declared);
}

/// Returns the launch that the environment describes, or a job of one rank if it describes none.
/// Throws usage_error if the description is incomplete or contradicts itself. `mpi_has_one_rank`
/// says that MPI is running, and has found no other process.
[[gnu::cold]] inline launch launch_from_environment(bool mpi_has_one_rank = false) {
  if (launch_of_this_thread != nullptr) {
    return *launch_of_this_thread;
  }
  if (is_newcomer_process()) {
    return {};  // It meets the other ranks later, and the engine lets it make no call until then.
  }
  const launcher_variables* row = known_launchers.begin();
  while (row != known_launchers.end() && !launcher_reader(*row).is_complete()) {
    ++row;
  }
  const bool is_launched = row != known_launchers.end();
  launch found = is_launched ? launcher_reader(*row).read() : launch();
  const bool is_confirmed = is_launched || mpi_has_one_rank || variable("SLURM_STEP_ID").is_set();
  for (const launcher_variables* inner = known_launchers.begin(); inner != row; ++inner) {
    launcher_reader(*inner).check_incomplete(is_confirmed ? &found : nullptr);
  }
  if (found.size == 1 && (!is_launched || found.by == launcher::slurm)) {
    // Slurm is the outermost launcher, so one that hvcore does not know may be running inside it.
    check_no_sign_of_peers(is_confirmed ? solitude::observed : solitude::assumed);
  } else if (found.size == 1) {
    check_hides_no_job(found, row);
  }
  return found;
}

/// Throws usage_error if a job of several ranks has no name. Backends whose ranks find each other
/// by that name call this.
[[gnu::cold]] inline void check_job_is_named(const launch& found) {
  if (found.job.empty() && found.size > 1) {
    raise<usage_error>({found.size_variable, " is ", found.size,
                        " but HVCORE_JOB is not set; give it the same value on every rank of this "
                        "job, and a different one for other jobs"});
  }
}

}  // namespace hvcore::detail
