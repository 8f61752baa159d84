#include <hvcore/backends/mpi.hpp>

void train(MPI_Comm some_ranks) {
  hvcore::communicator<hvcore::mpi_backend> world;
  hvcore::communicator part(hvcore::mpi_backend{some_ranks});
}
