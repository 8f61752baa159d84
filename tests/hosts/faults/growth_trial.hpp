// Plays the events of a growth_plan, and checks that they end with one job of the right ranks.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdio>
#include <thread>

#include "hosts/faults/growth_plan.hpp"
#include "hosts/faults/trial.hpp"

namespace faults {

class growth_trial : public trial {
 public:
  explicit growth_trial(const growth_plan& growth) : trial(growth.job), growth_(growth) {}

  void run() {
    while (std::ssize(ranks_) < job_.first_ranks) {
      start_next_rank();
    }
    await([&] { return trained() == first_ranks(); });
    std::ranges::for_each(growth_.events, [&](const event& each) { play(each); });
    await([&] {
      watch_victim();
      return has_settled();
    });
    status_.may_finish = true;
    await([&] {
      watch_victim();
      return (running() & ~(cut_off_ & ~trained())) == 0;
    });
    // The others come back. One that is still a newcomer need not search until its time is up.
    for (const int rank : in(everyone() & ~trained())) {
      status_.must_leave[rank] = true;
    }
    undo_faults();
    await([&] { return resume_all() == 0; });
    check_outcome();
  }

 private:
  [[nodiscard]] unsigned first_ranks() const { return (1U << job_.first_ranks) - 1; }

  template <class Predicate>
  unsigned started_where(Predicate holds) {
    unsigned set = 0;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      set |= holds(rank) ? 1U << rank : 0;
    }
    return set;
  }

  unsigned trained() {
    return started_where([&](int rank) { return status_.attempts[rank] > 0; });
  }

  unsigned running() {
    return started_where([&](int rank) { return !ranks_[rank].has_ended(); }) & ~stopped_;
  }

  /// Returns the processes that have not ended. A victim may reach its message only now.
  unsigned resume_all() {
    return started_where([&](int rank) {
      return !ranks_[rank].has_ended() && ::kill(ranks_[rank].pid(), SIGCONT) == 0;
    });
  }

  void watch_victim() {
    const fault* const aimed = growth_.only_fault();
    if (aimed != nullptr && aimed->at_message != 0 && aimed->victim < std::ssize(ranks_)) {
      strike_if_at_message(*aimed);
    }
  }

  void play(const event& next) {
    const clock::time_point due = clock::now() + next.delay;
    await([&] {
      watch_victim();
      return clock::now() >= due;
    });
    switch (next.kind) {
      case event_kind::arrival:
        return start_next_rank();
      case event_kind::departure:
        dismissed_ |= 1U << next.process;
        return status_.must_leave[next.process].store(true);
      case event_kind::fault:
        return strike(*growth_.only_fault());
    }
  }

  /// Returns whether every process has entered or left, as far as it can. The last rank cannot
  /// leave, and a newcomer that is cut off may not find the job.
  bool has_settled() {
    const unsigned awaited = running() & ~(cut_off_ & ~trained());
    return (awaited & ~trained()) == 0 &&
           ((awaited & dismissed_) == 0 || std::has_single_bit(awaited));
  }

  /// Returns whether the first ranks that stay are sure to be a quorum against all who were hit.
  [[nodiscard]] bool must_finish() const {
    const unsigned hit = killed_ | stopped_ | cut_off_;
    const int safe = std::popcount(first_ranks() & ~hit & ~dismissed_);
    if (job_.backend == hvcore::backend_kind::shm) {
      return safe > 0 || hit == 0;
    }
    // In a tie the lowest rank wins, and the first ranks come before all newcomers.
    return safe > std::popcount(hit) || (safe == std::popcount(hit) && (hit & first_ranks()) == 0);
  }

  /// A job may end unfinished for two reasons only. Either the one rank that it had was killed, or
  /// no side of a broken network can prove that the other has stopped.
  void check_had_no_way_on(unsigned left) {
    const unsigned survivors = trained() & ~killed_ & ~left;
    if (survivors == 0) {
      std::puts("  no job: its only rank was killed");
      expect((killed_ & started_where([&](int rank) { return status_.has_state[rank].load(); })) !=
             0);
      return;
    }
    std::puts("  no job: there was no quorum");
    print_errors();
    expect(job_.backend != hvcore::backend_kind::shm && (killed_ | stopped_ | cut_off_) != 0);
    for (const int rank : in(survivors)) {
      test::expect_mentions(status_.last_error[rank].data(), {"behind a broken link"});
    }
  }

  void check_outcome() {
    const unsigned finishers = check_one_job();
    const unsigned hit = killed_ | stopped_ | cut_off_;
    const unsigned left = started_where([&](int rank) { return status_.has_left[rank].load(); });
    expect((left & ~dismissed_ & trained()) == 0);
    std::printf("  hit %x, left %x, finished %x%s\n", hit, left, finishers,
                must_finish() ? " as required" : "");
    if (must_finish()) {
      const unsigned wanted = everyone() & ~hit & ~dismissed_;
      expect(finishers != 0 && (finishers & wanted) == wanted);
      expect((finishers & dismissed_ & ~hit) == 0 || wanted == 0);
    }
    if (finishers == 0) {
      check_had_no_way_on(left);
    }
    // Only the loss of a rank that has trained can make the others go back to a commit.
    expect(!status_.has_repeated_step || (hit & trained()) != 0 || status_.timed_out);
  }

  const growth_plan& growth_;
  unsigned dismissed_ = 0;
};

}  // namespace faults
