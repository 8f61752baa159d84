// Measures the allreduces of one training step, beside one MPI_Allreduce for each tensor.
// usage: mpirun -n RANKS step [--quick]
// With --quick it takes a few seconds: it repeats less, and leaves out autotuning and GPT-2.

#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "replay.hpp"

namespace {

using communicator = hvcore::communicator<hvcore::shm_backend>;

/// Runs steps on `tuned` until its autotuner has settled.
benchmark::contender autotuned(benchmark::replay& step, communicator& tuned) {
  benchmark::contender made = step.with(tuned, "hvcore, autotuned", false);
  made.prepare();
  for (int tuning_step = 0; tuning_step < 100; ++tuning_step) {
    made.run();
  }
  return made;
}

bool compare(communicator& comm, communicator& traced, const benchmark::workload& work,
             bool with_autotuning) {
  benchmark::replay step(comm, work);
  communicator tuned({.autotune = true, .log_level = hvcore::log_level::error});
  std::vector<benchmark::contender> contenders{step.with_mpi(), step.with(comm, "hvcore", false),
                                               step.with(traced, "hvcore, timeline on", false)};
  if (with_autotuning) {
    contenders.push_back(autotuned(step, tuned));
  }
  contenders.push_back(step.with(comm, "hvcore fusion_buffer", true));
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

int main(int argc, char** argv) {
  return benchmark::run_main([&] {
    const bool is_quick = argc == 2 && std::string_view(argv[1]) == "--quick";
    if (argc != 1 && !is_quick) {
      throw std::invalid_argument("usage: mpirun -n RANKS step [--quick]");
    }
    communicator comm;
    const std::string trace = comm.broadcast_bytes(std::filesystem::temp_directory_path() /
                                                   ("hvcore-step-" + std::to_string(::getpid())));
    communicator traced({.timeline = trace});
    std::filesystem::remove(trace);  // Every rank has the file open, and can still write to it.

    if (comm.rank() == 0) {
      std::printf("# %d ranks, shared memory; milliseconds of the slower rank\n", comm.size());
      std::printf("# %-14s %-22s %10s %10s %10s %7s %9s\n", "model", "contender", "median", "25%",
                  "75%", "#wrong", "speed-up");
    }
    std::vector<benchmark::workload> workloads{
        {"ResNet-50", benchmark::resnet50(), false, 2, is_quick ? 2 : 10},
        {"GPT-2 small", benchmark::gpt2_small(), false, 1, 5},
        {"1,000 x 1 KiB", benchmark::many_small(), true, 10, is_quick ? 10 : 50}};
    if (is_quick) {
      workloads.erase(workloads.begin() + 1);
    }
    bool all_right = true;
    for (const benchmark::workload& work : workloads) {
      all_right &= compare(comm, traced, work, !is_quick);
    }
    return all_right;
  });
}
