// Runs the conformance suite on a GPU backend over shared memory.
// usage: gpu_conformance_shm nccl|ipc|staged RANKS

#include <cstdio>
#include <string>

#include "conformance/suite.hpp"
#include "gpu/mirrored_communicator.hpp"

int main(int argc, char** argv) try {
  test::expect(argc == 3);
  test::skip_without_gpu();
  test::any_ops::chosen = argv[1];
  hvcore::spawn(std::stoi(argv[2]), [](hvcore::communicator<hvcore::shm_backend>& world) {
    test::let_nccl_share_gpus(world.rank(), world.size());
    for (const hvcore::config& settings : conformance::configurations()) {
      test::mirrored_communicator comm{test::gpu_communicator<>(settings)};
      conformance::run_suite(comm);
    }
  });
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
