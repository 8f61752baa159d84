// The gradients of one training step, beside one MPI_Allreduce for each tensor.
// usage: mpirun -n RANKS step

#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include "replay.hpp"

namespace {

using communicator = hvcore::communicator<hvcore::shm_backend>;

bool compare(communicator& comm, communicator& traced, const benchmark::workload& work) {
  benchmark::replay step(comm, work);
  communicator tuned({.autotune = true, .log_level = hvcore::log_level::error});
  const benchmark::contender autotuned = step.with(tuned, "hvcore, autotuned", false);
  autotuned.prepare();
  for (int tuning_step = 0; tuning_step < 100; ++tuning_step) {
    autotuned.run();
  }
  const std::vector<benchmark::contender> contenders{
      step.with_mpi(), step.with(comm, "hvcore", false),
      step.with(traced, "hvcore, timeline on", false), autotuned,
      step.with(comm, "hvcore fusion_buffer", true)};
  const std::vector<benchmark::result> results =
      benchmark::race(contenders, work.turns, work.calls);
  for (std::size_t i = 0; i < results.size() && comm.rank() == 0; ++i) {
    const benchmark::result& each = results[i];
    std::printf("  %-14s %-22s %10.3f  %9.3f  %9.3f %7lu %9.2f\n", work.name,
                contenders[i].name.c_str(), each.median * 1e3, each.lower_quartile * 1e3,
                each.upper_quartile * 1e3, each.wrong, results.front().median / each.median);
  }
  return benchmark::all_right(results);
}

}  // namespace

int main() {
  return benchmark::run_main([] {
    communicator comm;
    const std::string trace = comm.broadcast_bytes(std::filesystem::temp_directory_path() /
                                                   ("hvcore-step-" + std::to_string(::getpid())));
    communicator traced({.timeline = trace});
    std::filesystem::remove(trace);  // Every rank has it open, and goes on writing.

    if (comm.rank() == 0) {
      std::printf("# %d ranks, shared memory; milliseconds of the slower rank\n", comm.size());
      std::printf("# %-14s %-22s %10s %10s %10s %7s %9s\n", "model", "contender", "median", "25%",
                  "75%", "#wrong", "speed-up");
    }
    bool all_right = compare(comm, traced, {"ResNet-50", benchmark::resnet50(), false, 2, 30});
    all_right &= compare(comm, traced, {"GPT-2 small", benchmark::gpt2_small(), false, 1, 7});
    all_right &= compare(comm, traced, {"1,000 x 1 KiB", benchmark::many_small(), true, 10, 50});
    return all_right;
  });
}
