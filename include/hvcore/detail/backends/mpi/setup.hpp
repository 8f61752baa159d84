// The start-up of the MPI backend: checks the application's MPI communicator, duplicates it, and
// finds out which ranks share a host.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/backends/mpi/runtime.hpp>
#include <hvcore/detail/bootstrap/cpu_placement.hpp>
#include <hvcore/detail/bootstrap/launcher_environment.hpp>
#include <hvcore/detail/bootstrap/peer_checks.hpp>
#include <hvcore/detail/os/backoff.hpp>

namespace hvcore::detail::mpi {

/// Throws usage_error if MPI has found only this process although it has peers. That happens under
/// a launcher that this MPI does not know, and each process would then train alone.
[[gnu::cold]] inline void check_launcher() {
  int size = 0;
  check(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  if (size > 1) {
    return;
  }
  if (const launch found = launch_from_environment(true); found.size > 1) {
    raise<usage_error>({found.size_variable, " is ", found.size, " but MPI has one rank; use the ",
                        "launcher of the MPI that the program was built with, or another backend. ",
                        how_to_run_alone});
  }
}

/// Throws usage_error unless hvcore can run on `comm`.
[[gnu::cold]] inline void check_usable(MPI_Comm comm) {
  if (comm == MPI_COMM_NULL) {
    raise<usage_error>({"mpi_backend was given MPI_COMM_NULL"});
  }
  int is_inter = 0;
  check(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) {
    raise<usage_error>({"mpi_backend was given an intercommunicator"});
  }
}

/// Returns a private duplicate of `comm`, on which MPI returns errors instead of aborting. A rank
/// may be late for this first call of hvcore's, so it waits under the watchdog.
[[gnu::cold]] inline comm_handle duplicate(MPI_Comm comm, const watchdog& watch) {
  auto copy = std::make_unique<comm_handle>();
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Comm_idup(comm, copy->out(), &request), "MPI_Comm_idup");
  const auto rest = [](seconds waited) {
    constexpr backoff_policy pace{
        .fraction = 1.0 / 16, .shortest = seconds(0), .longest = seconds(2e-3)};
    pace.rest(waited);
  };
  try {
    watch.wait_until([&] { return has_completed(request); }, rest,
                     [] { return std::vector<int>(); });
  } catch (...) {
    // MPI_Comm_idup cannot be cancelled and may still write to the handle, so the handle is leaked.
    static_cast<void>(copy.release());  // NOLINT(bugprone-unused-return-value)
    throw;
  }
  check(MPI_Comm_set_errhandler(copy->get(), MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return std::move(*copy);
}

/// Throws mismatch_error on all ranks unless they agree on backend_context::is_cross_level.
[[gnu::cold]] inline void compare_levels(const comm_handle& comm, char is_cross_level) {
  std::vector<char> all(static_cast<std::size_t>(comm.size()));
  check(MPI_Allgather(&is_cross_level, 1, MPI_CHAR, all.data(), 1, MPI_CHAR, comm.get()),
        "MPI_Allgather");
  bootstrap::check_same_level(all);
}

/// Fills in the `place` and `crowded` of `properties`. Every rank of `comm` must call this.
[[gnu::cold]] inline void discover_topology(const comm_handle& comm,
                                            backend_properties& properties) {
  comm_handle host;
  check(MPI_Comm_split_type(comm.get(), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, host.out()),
        "MPI_Comm_split_type");
  comm_handle across;
  check(MPI_Comm_split(comm.get(), host.rank(), 0, across.out()), "MPI_Comm_split");
  properties.place = {comm.rank(), comm.size(),   host.rank(),
                      host.size(), across.rank(), across.size()};
  const auto own = bootstrap::cpu_placement::of_this_thread();
  std::vector<bootstrap::cpu_placement> all(static_cast<std::size_t>(comm.size()));
  check(MPI_Allgather(&own, sizeof(own), MPI_BYTE, all.data(), sizeof(own), MPI_BYTE, comm.get()),
        "MPI_Allgather");
  properties.crowded = own.is_crowded_by(all);
}

}  // namespace hvcore::detail::mpi
