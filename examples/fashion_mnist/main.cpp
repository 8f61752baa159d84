#include <cstdio>
#include <exception>
#include <stdexcept>

#include <hvcore/hvcore.hpp>

#if defined(FASHION_MNIST_WITH_MPI)
#include <hvcore/backends/mpi.hpp>
#endif

#include "trainer.hpp"

int main(int argc, char** argv) try {
  const fashion::options chosen = fashion::parse_options(argc, argv);
  if (chosen.help) {
    std::puts(fashion::usage);
    return 0;
  }
  const fashion::dataset training(chosen.data, "train");
  const fashion::dataset test(chosen.data, "t10k");
  const auto train = [&](auto&& comm) { fashion::trainer(comm).train(training, test, chosen); };

  if (chosen.ranks != 0) {
    hvcore::spawn(chosen.ranks, train);
  } else if (!chosen.mpi) {
    train(hvcore::communicator<hvcore::shm_backend>());
  } else {
#if defined(FASHION_MNIST_WITH_MPI)
    train(hvcore::communicator<hvcore::mpi_backend>());
#else
    throw std::invalid_argument("--mpi: this program was built without MPI");
#endif
  }
} catch (const std::exception& problem) {
  std::fprintf(stderr, "fashion_mnist: %s\n", problem.what());
  return 1;
}
