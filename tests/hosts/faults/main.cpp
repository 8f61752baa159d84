// Kills ranks, stops them and cuts their links at random moments, and judges what comes of it.
// usage: scripts/on-hosts fault_test FIRST_SEED LAST_SEED

#include <algorithm>
#include <bit>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "hosts/faults/rank.hpp"

namespace faults {
namespace {

using test::expect;

/// A host that is off the bridge sees no change, but that its packets are lost.
void set_link(int host, const std::string& state) {
  // NOLINTNEXTLINE(cert-env33-c, concurrency-mt-unsafe)
  expect(std::system(("ip link set port" + std::to_string(host) + " " + state).c_str()) == 0);
}

class trial {
 public:
  explicit trial(const plan& job)
      : job_(job),
        page_(sizeof(bulletin), MAP_SHARED | MAP_ANONYMOUS),
        board_(*new(page_.data()) bulletin{}) {}

  void run() {
    ranks_.reserve(most_ranks);
    for (int rank = 0; rank < job_.size(); ++rank) {
      ranks_.emplace_back([&] { return play(rank); });
    }
    std::ranges::for_each(job_.faults, [&](const fault& each) { inflict(each); });
    board_.may_finish = true;
    await_end_of(everyone() & ~stopped_);
    // Those that come back must find that they have been left behind.
    mend();
    await_end_of(everyone());
    judge();
  }

  void mend() {
    if (const int host = std::exchange(cut_host_, -1); host >= 0) {
      set_link(host, "master switch");
    }
    for (const int rank : in(stopped_)) {
      if (!ranks_[rank].has_ended()) {
        ::kill(ranks_[rank].pid(), SIGCONT);
      }
    }
  }

  /// How long the last survivor took to hear of a single death on shared memory, or else zero.
  [[nodiscard]] hvcore::seconds time_to_hear() const {
    clock::time_point latest = struck_at_;
    if (job_.faults.size() == 1 && is_death_on_one_host()) {
      for (const int rank : in(everyone() & ~killed_)) {
        latest = std::max(latest, board_.first_error_at[rank].load());
      }
    }
    return latest - struck_at_;
  }

  void print_errors() const {
    for (const int rank : in(everyone())) {
      std::printf("  rank %d, phase %d, finished with %x: %s\n", rank,
                  static_cast<int>(board_.phases[rank].load()), board_.finished_with[rank].load(),
                  board_.last_error[rank].data());
    }
  }

 private:
  int play(int rank) try {
    rank_process(job_, rank, board_).run();
    board_.phases[rank] = phase::done;
    return 0;
  } catch (const std::exception& problem) {
    std::printf("  rank %d: %s\n", rank, problem.what());
    return 1;
  }

  [[nodiscard]] unsigned everyone() const { return (1U << job_.size()) - 1; }

  static std::vector<int> in(unsigned set) {
    std::vector<int> ranks;
    for (; set != 0; set &= set - 1) {
      ranks.push_back(std::countr_zero(set));
    }
    return ranks;
  }

  template <class Condition>
  void await(const Condition& holds) const {
    while (!holds()) {
      if (clock::now() > deadline_) {
        test::fail("the job hangs");
      }
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  void await_end_of(unsigned set) {
    for (const int rank : in(set)) {
      await([&] { return ranks_[rank].has_ended(); });
    }
  }

  void inflict(const fault& next) {
    hvcore::detail::child_process& victim = ranks_[next.victim];
    await([&] {
      // These two come once, and may have been missed.
      const phase now = board_.phases[next.victim];
      const bool has_come = now == next.during ||
                            (next.during == phase::start_up && now > phase::start_up) ||
                            (next.during == phase::recovery && has_heard(next.victim));
      return has_come || victim.has_ended() || (stopped_ >> next.victim & 1) != 0;
    });
    std::this_thread::sleep_for(next.delay);
    if (victim.has_ended()) {
      return;
    }
    // A rank that has not begun to train may still be told that the start-up failed.
    was_starting_ |= std::ranges::any_of(
        in(everyone()), [&](int rank) { return board_.phases[rank] <= phase::start_up; });
    struck_at_ = clock::now();
    if (next.does == harm::cut || next.does == harm::freeze) {
      cut_off(job_.hosts[next.victim], next.does == harm::freeze);
    } else {
      strike(next.victim, next.does == harm::kill);
    }
  }

  void strike(int rank, bool kills) {
    if (!ranks_[rank].has_ended()) {
      ::kill(ranks_[rank].pid(), kills ? SIGKILL : SIGSTOP);
      (kills ? killed_ : stopped_) |= 1U << rank;
    }
  }

  void cut_off(int host, bool stops_its_ranks) {
    cut_host_ = host;
    set_link(host, "nomaster");
    for (const int rank : in(everyone())) {
      cut_off_ |= job_.hosts[rank] == host ? 1U << rank : 0;
    }
    for (const int rank : in(stops_its_ranks ? cut_off_ : 0)) {
      strike(rank, false);
    }
  }

  [[nodiscard]] bool has_heard(int rank) const {
    // An error in run_elastic()'s own calls is not seen by the training function.
    return board_.first_error_at[rank].load() != clock::time_point() ||
           clock::now() - struck_at_ > std::chrono::seconds(3);
  }

  [[nodiscard]] bool is_death_on_one_host() const {
    return job_.backend == hvcore::backend_kind::shm && stopped_ == 0 && !was_starting_;
  }

  /// The ranks that have no excuse not to finish together.
  [[nodiscard]] unsigned bound_to_finish() const {
    const unsigned healthy = everyone() & ~killed_ & ~stopped_;
    if (was_starting_ || job_.backend == hvcore::backend_kind::shm) {
      return was_starting_ ? 0 : healthy;
    }
    for (const unsigned side : {healthy & ~cut_off_, healthy & cut_off_}) {
      // One that dies in a recovery may have unread records, and its lines are then reset.
      const bool is_one_death = cut_off_ == 0 && job_.faults.front().does == harm::kill;
      const unsigned known_dead = is_one_death ? killed_ & 1U << job_.faults.front().victim : 0;
      if (std::popcount(side) > std::popcount(everyone() & ~side & ~known_dead)) {
        return side;
      }
    }
    return 0;
  }

  void judge() {
    unsigned finishers = 0;
    for (const int rank : in(everyone() & ~killed_)) {
      test::expect_equal(ranks_[rank].status(), 0);
      finishers |= board_.finished_with[rank] != 0 ? 1U << rank : 0;
    }
    for (const int rank : in(finishers)) {
      test::expect_equal(board_.finished_with[rank].load(), finishers);  // One job, not two.
    }
    // Where none is bound to, one that wakes may find that the others have given up, and go on.
    expect(bound_to_finish() == 0 || finishers == bound_to_finish());
    expect(!is_death_on_one_host() || !board_.timed_out);  // So they heard within the second.
    expect(::waitpid(-1, nullptr, WNOHANG) == -1);
  }

  const plan& job_;
  hvcore::detail::mapping page_;
  bulletin& board_;
  std::vector<hvcore::detail::child_process> ranks_;
  clock::time_point deadline_ = clock::now() + std::chrono::seconds(60);
  clock::time_point struck_at_{};
  bool was_starting_ = false;
  int cut_host_ = -1;
  unsigned killed_ = 0;
  unsigned stopped_ = 0;
  unsigned cut_off_ = 0;
};

}  // namespace
}  // namespace faults

int main(int argc, char** argv) try {
  test::expect(argc == 3);
  int failures = 0;
  hvcore::seconds slowest{};
  for (int seed = std::stoi(argv[1]); seed <= std::stoi(argv[2]); ++seed) {
    const faults::plan job(seed);
    std::printf("seed %d: %s\n", seed, job.describe().c_str());
    faults::trial run(job);
    try {
      run.run();
      slowest = std::max(slowest, run.time_to_hear());
    } catch (const std::exception& problem) {
      ++failures;
      std::printf("FAILED seed %d: %s\n", seed, problem.what());
      run.print_errors();
      run.mend();
    }
  }
  std::printf("%d failed. On shared memory all heard of a death within %.3f s.\n", failures,
              slowest.count());
  return failures == 0 ? 0 : 1;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
