// Runs the conformance suite on a GPU backend over any_backend.
// usage: LAUNCHER gpu_conformance_any nccl|staged
// HVCORE_BACKEND names the host backend.

#include <cstdio>

#include <hvcore/backends/any.hpp>

#include "conformance/suite.hpp"
#include "gpu/mirrored_communicator.hpp"

int main(int argc, char** argv) try {
  test::expect(argc == 2);
  test::skip_without_gpu();
  test::any_ops::chosen = argv[1];
  const hvcore::communicator<hvcore::any_backend> world;
  test::let_nccl_share_gpus(world.rank(), world.size());
  for (const hvcore::config& settings : conformance::configurations()) {
    test::mirrored_communicator comm{test::gpu_communicator<hvcore::any_backend>(settings)};
    conformance::run_suite(comm);
  }
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
