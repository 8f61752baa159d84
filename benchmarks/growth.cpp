// Measures what growth costs a job: the look for newcomers at each commit, and the pause in
// training when a rank is admitted or leaves.
// usage: growth_benchmark shm|gloo|ucx|shm+gloo|shm+ucx
//        scripts/on-hosts growth_benchmark BACKEND --two-hosts
//
// A job of two ranks admits a third and lets it leave again, several times. With --two-hosts, only
// rank 0 is on the first test host. A pause runs from the commit until rank 0 has finished the next
// collective of its training function.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <thread>
#include <vector>

#include <hvcore/backends/any.hpp>
#include <hvcore/elastic.hpp>

#include "growth_job.hpp"

namespace {

using clock = std::chrono::steady_clock;
using communicator = hvcore::communicator<hvcore::any_backend>;

constexpr int resizes = 5;

double milliseconds_since(clock::time_point start) {
  return 1e3 * hvcore::seconds(clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

/// The state is empty, so all the time of a commit is that of looking for newcomers.
void measure_commits(communicator& comm) {
  hvcore::elastic_state state;
  hvcore::run_elastic(comm, state, [&](communicator& current) {
    std::vector<double> times;
    for (int count = 0; count < 2000; ++count) {
      current.barrier();
      const clock::time_point start = clock::now();
      state.commit();
      times.push_back(1e3 * milliseconds_since(start));
    }
    if (current.rank() == 0) {
      std::printf("Looking for newcomers takes %.1f us at each commit.\n\n", median(times));
    }
  });
}

void measure_pauses(communicator& comm, std::size_t bytes) {
  std::vector<char> weights(bytes);
  int departures = 0;
  hvcore::elastic_state state;
  state.track("weights", hvcore::tensor_view(weights));
  state.track("departures", departures);

  std::vector<double> admitting;
  std::vector<double> leaving;
  std::vector<double> committing;
  std::vector<double> broadcasting;
  clock::time_point committed_at{};
  hvcore::run_elastic(comm, state, [&](communicator& current) {
    current.barrier();
    if (current.size() == 3) {
      admitting.push_back(milliseconds_since(committed_at));
      const clock::time_point start = clock::now();
      current.broadcast(hvcore::tensor_view(weights));
      current.barrier();
      broadcasting.push_back(milliseconds_since(start));
    } else if (!admitting.empty()) {
      leaving.push_back(milliseconds_since(committed_at));
      ++departures;
    }
    while (departures < resizes) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      current.barrier();
      committed_at = clock::now();
      state.commit();
      committing.push_back(milliseconds_since(committed_at));
    }
  });
  if (comm.rank() == 0) {
    std::printf("%10zu %10.1f %10.1f %10.1f %10.1f %10.1f\n", bytes, median(admitting),
                std::ranges::max(admitting), median(leaving), median(committing),
                median(broadcasting));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const benchmark::growth_setup chosen(argc, argv);
  run_job(chosen, measure_commits, 0);
  std::puts("Times in ms. The last two columns are an ordinary commit, which each pause includes,");
  std::puts("and a plain broadcast of the state to three ranks.");
  std::printf("%10s %10s %10s %10s %10s %10s\n", "bytes", "admission", "at worst", "departure",
              "commit", "broadcast");
  for (const std::size_t bytes : {std::size_t{8}, std::size_t{2} << 20, std::size_t{100} << 20}) {
    run_job(chosen, [&](communicator& comm) { measure_pauses(comm, bytes); }, resizes);
  }
  return 0;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
