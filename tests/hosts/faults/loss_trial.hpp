// Injects the faults of a plan, and checks that the ranks that can finish do so.
#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <thread>

#include "hosts/faults/trial.hpp"

namespace faults {

/// A trial in which a job of a fixed set of ranks loses one or two.
class loss_trial : public trial {
 public:
  using trial::trial;

  void run() {
    while (std::ssize(ranks_) < job_.size()) {
      start_next_rank();
    }
    std::ranges::for_each(job_.faults, [&](const fault& each) { inject(each); });
    status_.may_finish = true;
    await_end_of(everyone() & ~stopped_ & ~(has_hit_message_ ? cut_off_ : 0));
    // The ranks that were stopped or cut off come back, and must find that they have been excluded.
    undo_faults();
    await_end_of(everyone());
    check_outcome();
  }

  /// Returns how long the last survivor took to detect a single death on shared memory. For any
  /// other trial it returns zero.
  [[nodiscard]] hvcore::seconds detection_time() const {
    clock::time_point latest = injected_at_;
    if (job_.faults.size() == 1 && is_death_on_one_host()) {
      for (const int rank : in(everyone() & ~killed_)) {
        latest = std::max(latest, status_.first_error_at[rank].load());
      }
    }
    return latest - injected_at_;
  }

 private:
  void inject_at_message(const fault& next) {
    await([&] {
      return strike_if_at_message(next) || status_.attempts[next.victim] > 1 ||
             ranks_[next.victim].has_ended();
    });
  }

  void inject(const fault& next) {
    if (next.at_message != 0) {
      return inject_at_message(next);
    }
    if (job_.faults.back().at_message != 0) {
      // Every rank must be in its training function, where it notices the first fault.
      await([&] {
        return std::ranges::all_of(in(everyone()),
                                   [&](int rank) { return status_.attempts[rank] > 0; });
      });
    }
    hvcore::detail::child_process& victim = ranks_[next.victim];
    const auto is_due = [&] {
      // Start-up and recovery happen only once, and this process may have missed them.
      const phase now = status_.phases[next.victim];
      const bool has_come = now == next.during ||
                            (next.during == phase::start_up && now > phase::start_up) ||
                            (next.during == phase::recovery && has_detected_fault(next.victim));
      return has_come || victim.has_ended() || (stopped_ >> next.victim & 1) != 0;
    };
    await(is_due, std::chrono::microseconds(50));
    std::this_thread::sleep_for(next.delay);
    if (victim.has_ended()) {
      return;
    }
    // A rank that has not begun to train may still be told that the start-up failed.
    was_starting_ |= std::ranges::any_of(
        in(everyone()), [&](int rank) { return status_.phases[rank] <= phase::start_up; });
    injected_at_ = clock::now();
    strike(next);
  }

  [[nodiscard]] bool has_detected_fault(int rank) const {
    // The training function does not see an error in run_elastic()'s own calls. A rank is therefore
    // also assumed to have detected the fault after three seconds.
    return status_.first_error_at[rank].load() != clock::time_point() ||
           clock::now() - injected_at_ > std::chrono::seconds(3);
  }

  [[nodiscard]] bool is_death_on_one_host() const {
    return job_.backend == hvcore::backend_kind::shm && stopped_ == 0 && !was_starting_;
  }

  /// Returns the set of ranks that must finish together, or 0 if the faults allow the job to fail.
  [[nodiscard]] unsigned required_finishers() const {
    const unsigned healthy = everyone() & ~killed_ & ~stopped_;
    if (was_starting_ || job_.backend == hvcore::backend_kind::shm) {
      return was_starting_ ? 0 : healthy;
    }
    for (const unsigned side : {healthy & ~cut_off_, healthy & cut_off_}) {
      // Only the first victim is sure to count as dead in the quorum. A rank that dies during a
      // recovery may have unread records, so its connections are reset and it counts as silent.
      const bool is_one_death = cut_off_ == 0 && job_.faults.front().kind == fault_kind::kill;
      const unsigned known_dead = is_one_death ? killed_ & 1U << job_.faults.front().victim : 0;
      if (std::popcount(side) > std::popcount(everyone() & ~side & ~known_dead)) {
        return side;
      }
    }
    return 0;
  }

  void check_outcome() {
    const unsigned finishers = check_one_job();
    // If no rank is required to finish, one that is resumed may find that the others have given up,
    // and finish without them.
    expect(required_finishers() == 0 || finishers == required_finishers());
    // The timeout is one second, so this shows that the death was detected within that time.
    expect(!is_death_on_one_host() || !status_.timed_out);
  }

  clock::time_point injected_at_{};
  bool was_starting_ = false;
};

}  // namespace faults
