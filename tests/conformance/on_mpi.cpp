// usage: mpiexec -n RANKS conformance_mpi

#include <cstdio>

#include <hvcore/backends/mpi.hpp>

#include "conformance/suite.hpp"

int main() try {
  for (const hvcore::config& settings : conformance::configurations()) {
    hvcore::communicator<hvcore::mpi_backend> comm(settings);
    conformance::run_suite(comm);
  }
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
