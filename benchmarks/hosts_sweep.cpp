// Measures a float32 allreduce between hosts on each network backend, beside flat MPI.
// usage: mpirun ... hosts_sweep INTERFACE BYTES...

#include <algorithm>
#include <cstdio>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "between_hosts.hpp"
#include "race.hpp"

namespace {

bool measure(benchmark::hierarchies& all, std::size_t bytes) {
  std::vector<float> data(bytes / sizeof(float));
  const int rank = all.group.rank;
  const int ranks = all.group.size;
  const auto prepare = [&] {
    benchmark::fill(data, [&](std::size_t i) { return benchmark::input_value(i, rank); });
  };
  const auto count_wrong = [&] {
    return benchmark::count_wrong(data,
                                  [&](std::size_t i) { return benchmark::summed_value(i, ranks); });
  };
  const auto with_mpi = [&] {
    MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  };
  std::vector<benchmark::contender> contenders{{"MPI", prepare, with_mpi, count_wrong}};
  all.for_each([&](auto& comm, const char* name) {
    const auto run = [&] { comm.allreduce(hvcore::tensor_view(data), {.name = "x"}); };
    contenders.push_back({name, prepare, run, count_wrong});
  });

  const int calls = std::min(benchmark::calls_for(bytes), 100);
  const std::vector<benchmark::result> results = benchmark::race(contenders, 7, calls);
  for (std::size_t i = 0; i < results.size() && rank == 0; ++i) {
    std::printf("  %10zu  %-21s %11.1f %7lu %9.2f\n", bytes, contenders[i].name.c_str(),
                results[i].median * 1e6, results[i].wrong,
                results.front().median / results[i].median);
  }
  return benchmark::all_right(results);
}

}  // namespace

int main(int argc, char** argv) {
  return benchmark::run_main([&] {
    if (argc < 3) {
      throw std::invalid_argument("usage: mpirun ... hosts_sweep INTERFACE BYTES...");
    }
    benchmark::hierarchies all(argv[1]);
    if (all.group.rank == 0) {
      std::printf("# allreduce of float, %d ranks on %d hosts; median time of the slowest rank\n",
                  all.group.size, all.over_mpi.cross_size());
      std::printf("# %10s  %-21s %11s %7s %9s\n", "size(B)", "contender", "time(us)", "#wrong",
                  "speed-up");
    }
    bool all_right = true;
    for (const char* const text : std::span(argv + 2, argv + argc)) {
      const std::size_t bytes = std::stoul(text);
      if (bytes < sizeof(float) || bytes > std::size_t{4} << 30) {
        throw std::invalid_argument("a size is 4 bytes to 4 GiB, not " + std::string(text));
      }
      all_right = measure(all, bytes) && all_right;
    }
    return all_right;
  });
}
