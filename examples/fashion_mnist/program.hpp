#pragma once

#include <cstdio>
#include <exception>
#include <stdexcept>

#include <hvcore/hvcore.hpp>

#if defined(FASHION_MNIST_WITH_MPI)
#include <hvcore/backends/mpi.hpp>
#endif

#include "trainer.hpp"

namespace fashion {

/// Reads the options and the data, and calls `body(communicator&, job)` on every rank.
template <class Body>
int run_program(int argc, char** argv, Body body) try {
  const options chosen = parse_options(argc, argv);
  if (chosen.help) {
    std::puts(usage);
    return 0;
  }
  const job work{chosen, dataset(chosen.data, "train"), dataset(chosen.data, "t10k")};
  const auto run_rank = [&](auto&& comm) { body(comm, work); };

  if (chosen.ranks != 0) {
    hvcore::spawn(chosen.ranks, run_rank);
  } else if (!chosen.mpi) {
    run_rank(hvcore::communicator<hvcore::shm_backend>());
  } else {
#if defined(FASHION_MNIST_WITH_MPI)
    run_rank(hvcore::communicator<hvcore::mpi_backend>());
#else
    throw std::invalid_argument("--mpi: this program was built without MPI");
#endif
  }
  return 0;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "fashion_mnist: %s\n", problem.what());
  return 1;
}

}  // namespace fashion
