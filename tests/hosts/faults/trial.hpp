// The processes of one fault-injection trial, the means to harm them, and the checks that hold for
// every trial.
#pragma once

#include <sys/wait.h>

#include <bit>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include <hvcore/detail/os/child_process.hpp>
#include <hvcore/detail/os/memory.hpp>

#include "hosts/faults/rank.hpp"

namespace faults {

using test::expect;

/// Attaches a host to the bridge or detaches it. A detached host gets no error, and only loses its
/// packets.
inline void set_link(int host, const std::string& state) {
  // NOLINTNEXTLINE(cert-env33-c, concurrency-mt-unsafe)
  expect(std::system(("ip link set port" + std::to_string(host) + " " + state).c_str()) == 0);
}

class trial {
 public:
  explicit trial(const plan& job)
      : job_(job),
        page_(sizeof(shared_status), MAP_SHARED | MAP_ANONYMOUS),
        status_(*new(page_.data()) shared_status{}) {
    ranks_.reserve(max_ranks);
  }

  /// Returns whether the victim of an aimed fault got as far as sending that message.
  [[nodiscard]] bool has_hit_message() const { return has_hit_message_; }

  void undo_faults() {
    if (const int host = std::exchange(cut_host_, -1); host >= 0) {
      set_link(host, "master switch");
    }
    for (const int rank : in(stopped_)) {
      if (!ranks_[rank].has_ended()) {
        ::kill(ranks_[rank].pid(), SIGCONT);
      }
    }
  }

  void print_errors() const {
    for (const int rank : in(everyone())) {
      std::printf("  rank %d, phase %d, finished with %x: %s\n", rank,
                  static_cast<int>(status_.phases[rank].load()), status_.finished_with[rank].load(),
                  status_.last_error[rank].data());
    }
  }

 protected:
  void start_next_rank() {
    const int rank = static_cast<int>(ranks_.size());
    ranks_.emplace_back([&] { return run_rank(rank); });
  }

  int run_rank(int rank) try {
    rank_process(job_, rank, status_).run();
    status_.phases[rank] = phase::done;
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

  /// Frequent polls cost more processor time than the ranks do. Only a wait for a condition that
  /// holds briefly, or that a fault must follow at once, needs a shorter `interval`.
  template <class Condition>
  void await(const Condition& holds,
             std::chrono::microseconds interval = std::chrono::milliseconds(2)) const {
    while (!holds()) {
      if (clock::now() > deadline_) {
        test::fail("the job hangs");
      }
      std::this_thread::sleep_for(interval);
    }
  }

  void await_end_of(unsigned set) {
    for (const int rank : in(set)) {
      await([&] { return ranks_[rank].has_ended(); });
    }
  }

  void strike(const fault& next) {
    if (next.kind == fault_kind::cut || next.kind == fault_kind::freeze) {
      cut_off(job_.hosts[next.victim], next.kind == fault_kind::freeze);
    } else {
      kill_or_stop(next.victim, next.kind == fault_kind::kill);
    }
  }

  /// The victim of an aimed fault stops itself before the message, so that the fault comes at
  /// exactly that point. Returns whether that has happened.
  bool strike_if_at_message(const fault& next) {
    const pid_t victim = ranks_[next.victim].pid();
    siginfo_t stop{};
    ::waitid(P_PID, victim, &stop, WSTOPPED | WNOHANG);
    if (stop.si_pid != 0 && !std::exchange(has_hit_message_, true)) {
      strike(next);
      if (next.kind == fault_kind::cut) {
        ::kill(victim, SIGCONT);
      }
    }
    return has_hit_message_;
  }

  void kill_or_stop(int rank, bool kills) {
    if (rank < std::ssize(ranks_) && !ranks_[rank].has_ended()) {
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
      kill_or_stop(rank, false);
    }
  }

  /// Checks that no process has failed or is left, and returns the ranks that have finished.
  unsigned check_one_job() {
    unsigned finishers = 0;
    for (const int rank : in(everyone() & ~killed_)) {
      test::expect_equal(ranks_[rank].status(), 0);
      finishers |= status_.finished_with[rank] != 0 ? 1U << rank : 0;
    }
    for (const int rank : in(finishers)) {
      // All finishers must be in one group. Anything else is a split brain.
      test::expect_equal(status_.finished_with[rank].load(), finishers);
    }
    expect(::waitpid(-1, nullptr, WNOHANG) == -1);
    return finishers;
  }

  // NOLINTBEGIN(*-non-private-member-variables-in-classes)
  const plan& job_;
  hvcore::detail::mapping page_;
  shared_status& status_;
  std::vector<hvcore::detail::child_process> ranks_;
  clock::time_point deadline_ = clock::now() + std::chrono::seconds(60);
  bool has_hit_message_ = false;
  int cut_host_ = -1;
  unsigned killed_ = 0;
  unsigned stopped_ = 0;
  unsigned cut_off_ = 0;
  // NOLINTEND(*-non-private-member-variables-in-classes)
};

}  // namespace faults
