// Decides which backend suits a launch. The ranks cannot communicate yet, so every rank has to
// reach the same answer from its own environment variables.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>

#include <hvcore/detail/backends/any/backend_kind.hpp>
#include <hvcore/detail/bootstrap/growth_environment.hpp>
#include <hvcore/detail/bootstrap/launcher_environment.hpp>
#include <hvcore/detail/support/environment.hpp>

namespace hvcore::detail {

/// Says what a program links in order to have a backend.
constexpr std::string_view library_for(backend_kind kind) {
  switch (kind) {
    case backend_kind::mpi:
    case backend_kind::shm_and_mpi:
      return "hvcore::mpi (or compile with mpicxx and -DHVCORE_WITH_MPI)";
    case backend_kind::gloo:
    case backend_kind::shm_and_gloo:
      return "hvcore::gloo (or compile with -DHVCORE_WITH_GLOO and -lgloo)";
    case backend_kind::ucx:
    case backend_kind::shm_and_ucx:
      return "hvcore::ucx (or compile with -DHVCORE_WITH_UCX, -lucp and -lucs)";
    case backend_kind::oneccl:
      return "hvcore::oneccl (or compile with -DHVCORE_WITH_ONECCL and -lccl)";
    case backend_kind::shm:
      break;
  }
  return "hvcore::hvcore";
}

/// Chooses among the backends that a file was compiled with.
class backend_chooser {
 public:
  /// `mpi_speaks_pmi` says whether the MPI among them can be started through PMI.
  explicit backend_chooser(std::span<const backend_kind> built, bool mpi_speaks_pmi = false)
      : built_(built), mpi_speaks_pmi_(mpi_speaks_pmi) {}

  /// Chooses `kind`, or throws usage_error if it was not built.
  [[nodiscard]] backend_choice require(backend_kind kind, std::string_view reason) const {
    if (!has(kind)) {
      std::string names;
      for (const backend_kind each : built_) {
        append(names, {names.empty() ? "" : ", ", to_string(each)});
      }
      raise<usage_error>({reason, ", which calls for the backend ", to_string(kind),
                          ", but the program was built with only ", names, "; link it with ",
                          library_for(kind)});
    }
    return {kind, std::string(reason)};
  }

  /// Chooses what HVCORE_BACKEND names. If that is unset or "auto", it goes by the launcher.
  [[nodiscard]] backend_choice from_environment() const {
    return is_named_by_environment() ? named() : for_launch(launch_from_environment());
  }

  /// Does the same for a group that the program describes, in place of a launcher.
  [[nodiscard]] backend_choice for_group(bool is_one_host) const {
    if (is_named_by_environment()) {
      return named();
    }
    return is_one_host ? backend_choice{backend_kind::shm, "all ranks are on one host"}
                       : require(without_mpi(), "the ranks may be on several hosts");
  }

  static bool is_named_by_environment() {
    const variable wanted("HVCORE_BACKEND");
    return wanted.is_set() && !wanted.is_one_of("auto");
  }

 private:
  [[nodiscard]] backend_choice named() const {
    const variable wanted("HVCORE_BACKEND");
    return require(
        wanted.as_enum(spellings_of,
                       "auto, shm, mpi, gloo, ucx, oneccl, shm+mpi, shm+gloo or shm+ucx"),
        concat({"HVCORE_BACKEND is ", wanted.value()}));
  }

  /// Returns the values of HVCORE_BACKEND that select the backend, separated by spaces.
  static std::string_view spellings_of(backend_kind kind) {
    switch (kind) {
      case backend_kind::shm:
      case backend_kind::mpi:
      case backend_kind::gloo:
      case backend_kind::ucx:
      case backend_kind::oneccl:
        return to_string(kind);
      case backend_kind::shm_and_mpi:
        return "shm+mpi mpi+shm";
      case backend_kind::shm_and_gloo:
        return "shm+gloo gloo+shm";
      case backend_kind::shm_and_ucx:
        return "shm+ucx ucx+shm";
    }
    return {};
  }

  [[nodiscard]] bool has(backend_kind kind) const {
    return std::ranges::find(built_, kind) != built_.end();
  }

  [[nodiscard]] backend_choice for_launch(const launch& found) const {
    if (const growth_scope scope = growth_from_environment(); scope != growth_scope::off) {
      return require(scope == growth_scope::host ? backend_kind::shm : without_mpi(),
                     concat({"HVCORE_GROWTH is ", name_of(scope)}));
    }
    if (found.size == 1) {
      return {backend_kind::shm, "there is one rank"};
    }
    const variable rendezvous = variable("HVCORE_ADDRESS").or_else("HVCORE_RENDEZVOUS_DIR");
    if (found.hosts_variable != nullptr) {
      const std::string evidence =
          concat({" (", found.size, " ranks; ", found.hosts_variable, " is ",
                  variable(found.hosts_variable).as_count(1), ")"});
      if (!found.spans_hosts) {
        return {backend_kind::shm, concat({"all ranks are on one host", evidence})};
      }
      return require(between_hosts(found, rendezvous.is_set()),
                     concat({"the ranks are on several hosts", evidence}));
    }
    if (rendezvous.is_set()) {
      return require(without_mpi(), concat({rendezvous.name(), " is set"}));
    }
    // The number of hosts is unknown. A hierarchy works for any number, if it can be started.
    const backend_kind wider = between_hosts(found, false);
    const bool can_bootstrap =
        wider == backend_kind::shm_and_mpi || variable("MASTER_ADDR").is_set();
    if (found.by != launcher::hvcore && has(wider) && can_bootstrap) {
      return {wider, "the launcher does not say how many hosts there are"};
    }
    return {backend_kind::shm, "nothing tells of another host"};
  }

  static bool asks_for_gloo() {
    const variable controller("HOROVOD_CONTROLLER");
    return controller.is_set() &&
           controller.as_choice({{"mpi", 0}, {"gloo", 1}}, "mpi or gloo") != 0;
  }

  /// Returns the best backend between hosts that needs no MPI launcher. If none was built, it
  /// returns the one to recommend.
  [[nodiscard]] backend_kind without_mpi() const {
    using enum backend_kind;
    if (has(shm_and_gloo) && (!has(shm_and_ucx) || asks_for_gloo())) {
      return shm_and_gloo;
    }
    return has(oneccl) && !has(shm_and_ucx) ? oneccl : shm_and_ucx;
  }

  /// Returns the backend for several hosts. MPI is possible only under a launcher that MPI knows.
  /// Even there another is used if it was built, and is asked for or is all that there is.
  [[nodiscard]] backend_kind between_hosts(const launch& found, bool has_rendezvous) const {
    const bool is_mpi_launch = found.by == launcher::open_mpi || found.by == launcher::pmi ||
                               (found.by == launcher::slurm && can_start_mpi_under_srun());
    const bool avoids_mpi = asks_for_gloo() || has_rendezvous || !has(backend_kind::shm_and_mpi);
    return !is_mpi_launch || (avoids_mpi && has(without_mpi())) ? without_mpi()
                                                                : backend_kind::shm_and_mpi;
  }

  /// Open MPI aborts under srun's PMI plugins unless it was configured for them, which is rare. It
  /// is tried there only if the program has nothing else.
  [[nodiscard]] bool can_start_mpi_under_srun() const {
    const bool is_last_resort = has(backend_kind::shm_and_mpi) && !has(without_mpi());
    return variable("PMIX_RANK").is_set() ||
           (variable("PMI_RANK").is_set() && (mpi_speaks_pmi_ || is_last_resort));
  }

  std::span<const backend_kind> built_;
  bool mpi_speaks_pmi_;
};

}  // namespace hvcore::detail
