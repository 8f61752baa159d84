// Kills ranks, stops them and cuts their hosts off at random moments. It then checks that the job
// neither hangs nor splits in two, and that the ranks that can finish do so.
// usage: scripts/on-hosts fault_test FIRST_SEED LAST_SEED
//
// The same, while newcomers arrive and ranks leave:
// usage: scripts/on-hosts fault_test growth FIRST_SEED LAST_SEED
//
// It can also aim one kind of fault at each message that one rank sends during a recovery, or
// during the admission of rank 2.
// usage: scripts/on-hosts fault_test BACKEND kill|stop|cut RANK [growth]

#include <algorithm>
#include <concepts>
#include <cstdio>
#include <map>
#include <string>

#include "hosts/faults/growth_trial.hpp"
#include "hosts/faults/loss_trial.hpp"

namespace faults {
namespace {

/// Runs trials, and keeps count of them.
class campaign {
 public:
  /// Returns whether an aimed fault has hit its message.
  template <class Trial, class Plan>
  bool run(const std::string& label, const Plan& job) {
    std::printf("%s: %s\n", label.c_str(), job.describe().c_str());
    Trial attempt(job);
    try {
      attempt.run();
      if constexpr (std::same_as<Trial, loss_trial>) {
        slowest_ = std::max(slowest_, attempt.detection_time());
      }
    } catch (const std::exception& problem) {
      ++failures_;
      std::printf("FAILED %s: %s\n", label.c_str(), problem.what());
      attempt.print_errors();
      attempt.undo_faults();
    }
    return attempt.has_hit_message();
  }

  void run_seeds(int first, int last) {
    for (int seed = first; seed <= last; ++seed) {
      run<loss_trial>("seed " + std::to_string(seed), plan(seed));
    }
    std::printf("On shared memory all detected a death within %.3f s.\n", slowest_.count());
  }

  void run_growth_seeds(int first, int last) {
    for (int seed = first; seed <= last; ++seed) {
      run<growth_trial>("seed " + std::to_string(seed), growth_plan(seed));
    }
  }

  template <class Trial, class Plan>
  void aim_at_each_message(const std::string& backend, const std::string& kind, int victim) {
    using enum hvcore::backend_kind;
    const std::map<std::string, hvcore::backend_kind> backends{
        {"gloo", gloo}, {"shm+gloo", shm_and_gloo}, {"ucx", ucx}, {"shm+ucx", shm_and_ucx}};
    const std::map<std::string, fault_kind> kinds{
        {"kill", fault_kind::kill}, {"stop", fault_kind::stop}, {"cut", fault_kind::cut}};
    fault aimed{kinds.at(kind), victim, phase::recovery, {}, 1};
    while (run<Trial>("aimed", Plan(backends.at(backend), aimed))) {
      ++aimed.at_message;
    }
    // The smallest recovery has two votes, an address and a move for each other rank.
    expect(aimed.at_message > 8);
  }

  [[nodiscard]] int failures() const { return failures_; }

 private:
  int failures_ = 0;
  hvcore::seconds slowest_{};
};

}  // namespace
}  // namespace faults

int main(int argc, char** argv) try {
  test::expect(argc >= 3 && argc <= 5);
  faults::campaign trials;
  if (argc == 3) {
    trials.run_seeds(std::stoi(argv[1]), std::stoi(argv[2]));
  } else if (argv[1] == std::string("growth")) {
    trials.run_growth_seeds(std::stoi(argv[2]), std::stoi(argv[3]));
  } else if (argc == 4) {
    trials.aim_at_each_message<faults::loss_trial, faults::plan>(argv[1], argv[2],
                                                                 std::stoi(argv[3]));
  } else {
    trials.aim_at_each_message<faults::growth_trial, faults::growth_plan>(argv[1], argv[2],
                                                                          std::stoi(argv[3]));
  }
  std::printf("%d failed.\n", trials.failures());
  return trials.failures() == 0 ? 0 : 1;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
