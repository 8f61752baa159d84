// Runs the conformance suite on a GPU backend over shared memory.
// usage: gpu_conformance_shm nccl|ipc|staged RANKS [--progress]

#include <chrono>
#include <cstdio>
#include <string>
#include <string_view>

#include "conformance/suite.hpp"
#include "gpu/mirrored_communicator.hpp"

namespace {

void print_progress(const char* name) {
  static const auto start = std::chrono::steady_clock::now();
  std::printf("%6.1f s: %s\n", hvcore::seconds(std::chrono::steady_clock::now() - start).count(),
              name);
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) try {
  const bool shows_progress = argc == 4 && std::string_view(argv[3]) == "--progress";
  test::expect(argc == 3 || shows_progress);
  test::skip_without_gpu();
  test::any_ops::chosen = argv[1];
  hvcore::spawn(std::stoi(argv[2]), [&](hvcore::communicator<hvcore::shm_backend>& world) {
    test::let_nccl_share_gpus(world.rank(), world.size());
    for (const hvcore::config& settings : conformance::configurations()) {
      test::mirrored_communicator comm{test::gpu_communicator<>(settings)};
      conformance::run_cases(comm, shows_progress && world.rank() == 0 ? &print_progress : nullptr);
    }
  });
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
