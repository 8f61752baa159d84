// Runs the frozen snippet backends_01.cpp, under mpirun.

#include <mpi.h>

void train(MPI_Comm some_ranks);

int main(int /*argc*/, char** /*argv*/) {
  train(MPI_COMM_WORLD);
  return 0;
}
