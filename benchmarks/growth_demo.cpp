// Measures how much the look for newcomers slows the Fashion-MNIST trainer down.
// usage: growth_demo_benchmark shm|gloo|ucx|shm+gloo|shm+ucx
//        scripts/on-hosts growth_demo_benchmark BACKEND --two-hosts
//
// Two ranks run the trainer with and without HVCORE_GROWTH by turns. The times of whole runs vary
// too much to show a difference of 1%. So each rank measures the share of its time that it spends
// between steps, where the trainer commits. That includes any wait for the other rank, which a
// trainer without the look would have in its next step instead.

#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <span>
#include <string_view>

#include "fashion_mnist/cpu_network.hpp"
#include "fashion_mnist/trainer.hpp"
#include "growth_job.hpp"

namespace {

using clock = std::chrono::steady_clock;
using communicator = hvcore::communicator<hvcore::any_backend>;

constexpr int rounds = 10;

struct times {
  hvcore::seconds in_steps{};
  hvcore::seconds between_steps{};

  [[nodiscard]] double percent_between() const {
    return 100 * between_steps / (in_steps + between_steps);
  }
};

/// A step runs from forward() to the end of update(). The trainer constructs its network itself, so
/// the times go to a static variable.
class timed_network : public fashion::cpu_network {
 public:
  using cpu_network::cpu_network;

  static inline times* totals = nullptr;  // NOLINT(*-avoid-non-const-global-variables)

  fashion::score forward(const fashion::dataset& data, std::span<const std::size_t> examples) {
    started_ = clock::now();
    if (ended_ != clock::time_point()) {
      totals->between_steps += started_ - ended_;
    }
    return cpu_network::forward(data, examples);
  }

  void update(float learning_rate) {
    cpu_network::update(learning_rate);
    ended_ = clock::now();
    totals->in_steps += ended_ - started_;
  }

 private:
  clock::time_point started_{};
  clock::time_point ended_{};
};

// NOLINTBEGIN(concurrency-mt-unsafe): the other threads of a rank read no variable.
void train(communicator& comm, const fashion::job& work, const char* growth, times& totals) {
  ::setenv("HVCORE_GROWTH", growth, 1);
  ::setenv("HVCORE_LEAVE_FILE", growth == std::string_view("off") ? "" : "no such file", 1);
  timed_network::totals = &totals;
  fashion::train<timed_network>(comm, work);
  timed_network::totals = nullptr;
}
// NOLINTEND(concurrency-mt-unsafe)

void measure(communicator& comm, const fashion::job& work, const char* scope) {
  test::expect(std::freopen("/dev/null", "w", stdout) != nullptr);  // The trainer prints its loss.
  times with;
  times without;
  for (int round = 0; round < rounds; ++round) {
    train(comm, work, scope, with);
    train(comm, work, "off", without);
  }
  std::fprintf(stderr, "Rank %d is between steps for %.2f%% of its time, and %.2f%% with growth.\n",
               comm.rank(), without.percent_between(), with.percent_between());
}

}  // namespace

int main(int argc, char** argv) try {
  const benchmark::growth_setup chosen(argc, argv);
  fashion::options options;
  options.epochs = 1;
  const fashion::job work{options, fashion::dataset(options.data, "train"),
                          fashion::dataset(options.data, "t10k")};
  run_job(chosen, [&](communicator& comm) { measure(comm, work, chosen.scope()); }, 0);
  return 0;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
