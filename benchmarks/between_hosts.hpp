// The communicators that the benchmarks between hosts compare.
#pragma once

#include <string>

#include <hvcore/backends/gloo.hpp>
#include <hvcore/backends/hierarchical.hpp>
#include <hvcore/backends/mpi.hpp>

// scripts/compare-revision also builds this file against revisions that lack UCX.
#if defined(HVCORE_WITH_UCX)
#include <hvcore/backends/ucx.hpp>
#endif

namespace benchmark {

template <class Cross>
using hierarchy = hvcore::hierarchical_backend<hvcore::shm_backend, Cross>;

/// One hierarchy over each network backend, all with default settings. mpirun starts the ranks.
struct hierarchies {
  explicit hierarchies(const std::string& interface)
      : group{.rank = over_mpi.rank(),
              .size = over_mpi.size(),
              .allgather = [this](const std::string& own) { return over_mpi.allgather_bytes(own); },
              .interface = interface} {}

  /// Calls `visit(communicator, name)` for each.
  template <class Visit>
  void for_each(const Visit& visit) {
#if defined(HVCORE_WITH_UCX)
    visit(over_ucx, "hvcore shm+ucx");
#endif
    visit(over_mpi, "hvcore shm+mpi");
    visit(over_gloo, "hvcore shm+gloo");
  }

  hvcore::communicator<hierarchy<hvcore::mpi_backend>> over_mpi;
  hvcore::network_group group;
#if defined(HVCORE_WITH_UCX)
  hvcore::communicator<hierarchy<hvcore::ucx_backend>> over_ucx{
      hierarchy<hvcore::ucx_backend>(hvcore::ucx_backend(group))};
#endif
  hvcore::communicator<hierarchy<hvcore::gloo_backend>> over_gloo{
      hierarchy<hvcore::gloo_backend>(hvcore::gloo_backend(group))};
};

}  // namespace benchmark
