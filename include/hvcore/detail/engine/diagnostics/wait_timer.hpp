// Measures how long this rank waits for each other rank, which shows who the stragglers are.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <hvcore/detail/engine/diagnostics/counters.hpp>
#include <hvcore/detail/engine/diagnostics/timeline_recorder.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/os/spin.hpp>

namespace hvcore::detail {

/// A rank waits in two ways: between rounds for another rank to start one, and during a round for
/// the last control message. The clock is read only for a wait of more than `brief_polls` polls.
class wait_timer {
 public:
  wait_timer(int rank, counters& totals, timeline_recorder& timeline)
      : rank_(rank), totals_(totals), timeline_(timeline) {}

  void note_idle_poll() {
    if (++idle_polls_ == brief_polls) {
      start();
    }
  }

  /// Starts the clock if it is not running, and returns when the current wait began.
  clock::time_point start() {
    if (waiting_since_ == clock::time_point()) {
      waiting_since_ = clock::now();
    }
    return waiting_since_;
  }

  /// Unless another rank started the round, this rank was only waiting for its own next call.
  void begin_round(bool started_by_peer) {
    const interval wait = stop();
    before_round_ = started_by_peer ? wait : interval();
  }

  /// `news_rank` had a reason to start the round, and `last_arrival` was the last to take part.
  void finish_round(int news_rank, int last_arrival) {
    charge(news_rank, before_round_);
    charge(last_arrival, stop());
  }

 private:
  struct interval {
    clock::time_point from{};
    clock::time_point to{};
  };

  interval stop() {
    idle_polls_ = 0;
    if (waiting_since_ == clock::time_point()) {
      return {};
    }
    return {std::exchange(waiting_since_, {}), clock::now()};
  }

  [[gnu::noinline]] void charge(int rank, const interval& wait) {
    if (wait.from == wait.to || rank < 0 || rank == rank_) {
      return;
    }
    const std::chrono::nanoseconds length = wait.to - wait.from;
    totals_.nanoseconds_waited_for[static_cast<std::size_t>(rank)] +=
        static_cast<std::uint64_t>(length.count());
    if (timeline_.is_on()) {
      timeline_.record_wait(rank, wait.from, wait.to);
    }
  }

  int rank_;
  counters& totals_;
  timeline_recorder& timeline_;
  int idle_polls_ = 0;
  clock::time_point waiting_since_{};
  interval before_round_;
};

}  // namespace hvcore::detail
