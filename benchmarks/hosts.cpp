// Measures a ResNet-50 step between hosts, beside flat MPI and the bound that the network sets.
// usage: mpirun ... hosts INTERFACE GIGABITS_A_SECOND [TURNS]

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "between_hosts.hpp"
#include "replay.hpp"

namespace {

/// Returns the bytes that this host has sent, including headers and acknowledgements.
double bytes_sent_on(const std::string& interface) {
  double count = 0;
  if (!(std::ifstream("/sys/class/net/" + interface + "/statistics/tx_bytes") >> count)) {
    throw std::invalid_argument("there is no network interface '" + interface + "'");
  }
  return count;
}

/// Returns the most bytes that any host sends in one step.
double bytes_on_link(const benchmark::contender& one, const std::string& interface) {
  one.prepare();
  const double before = bytes_sent_on(interface);
  MPI_Barrier(MPI_COMM_WORLD);
  one.run();
  MPI_Barrier(MPI_COMM_WORLD);
  double sent = bytes_sent_on(interface) - before;
  MPI_Allreduce(MPI_IN_PLACE, &sent, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return sent;
}

/// Adds a contender with compression::int8, and the bound of docs/api.md. `Compression` is a
/// parameter because scripts/compare-revision also builds this file against revisions without it.
template <class Communicator, class Compression = hvcore::compression>
void add_int8(std::vector<benchmark::contender>& contenders, benchmark::replay& step,
              Communicator& comm, const std::string& name) {
  if constexpr (requires { Compression::int8; }) {
    contenders.push_back(step.compressed(comm, name + " int8", Compression::int8, 1.F / 125));
  }
}

bool compare(const std::string& interface, double gigabits, int turns) {
  benchmark::hierarchies all(interface);
  auto& over_mpi = all.over_mpi;
  hvcore::communicator flat_gloo{hvcore::gloo_backend(all.group)};

  const benchmark::workload work{"ResNet-50", benchmark::resnet50(), false, 1, turns};
  benchmark::replay step(over_mpi, work);
  std::vector<benchmark::contender> contenders{step.with_mpi(), step.with_one_mpi_call()};
  all.for_each(
      [&](auto& comm, const char* name) { contenders.push_back(step.with(comm, name, false)); });
  contenders.push_back(step.with(flat_gloo, "hvcore gloo", false));
  all.for_each([&](auto& comm, const char* name) { add_int8(contenders, step, comm, name); });
  const std::vector<benchmark::result> results =
      benchmark::race(contenders, work.turns, work.calls);

  const double hosts = over_mpi.cross_size();
  const double least_bytes = 2 * (hosts - 1) / hosts * static_cast<double>(step.size_bytes());
  const double bound = 8 * least_bytes / (gigabits * 1e9);
  if (over_mpi.rank() == 0) {
    std::printf("# %d ranks on %.0f hosts. Each must send %.1f MB, which takes %.0f ms\n",
                over_mpi.size(), hosts, least_bytes / 1e6, bound * 1e3);
    std::printf("# %-22s %10s %10s %10s %7s %9s %9s\n", "contender", "median ms", "25%", "75%",
                "#wrong", "of bound", "MB sent");
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const benchmark::result& each = results[i];
    const double sent = bytes_on_link(contenders[i], interface);
    if (over_mpi.rank() == 0) {
      std::printf("  %-22s %10.0f %10.0f %10.0f %7lu %8.1f%% %9.1f\n", contenders[i].name.c_str(),
                  each.median * 1e3, each.lower_quartile * 1e3, each.upper_quartile * 1e3,
                  each.wrong, 100 * bound / each.median, sent / 1e6);
    }
  }
  return std::ranges::all_of(results, [](const benchmark::result& r) { return r.wrong == 0; });
}

}  // namespace

int main(int argc, char** argv) {
  return benchmark::run_main([&] {
    const int turns = argc == 4 ? std::stoi(argv[3]) : 5;
    if (argc < 3 || argc > 4 || turns < 1) {
      throw std::invalid_argument("usage: mpirun ... hosts INTERFACE GIGABITS_A_SECOND [TURNS]");
    }
    return compare(argv[1], std::stod(argv[2]), turns);
  });
}
