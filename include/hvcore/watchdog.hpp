#pragma once

#include <algorithm>
#include <atomic>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/config.hpp>
#include <hvcore/error.hpp>
#include <hvcore/log.hpp>
#include <hvcore/platform/clock.hpp>
#include <hvcore/platform/spin.hpp>
#include <hvcore/support/function_ref.hpp>

namespace hvcore {
namespace detail {

class engine;  // NOLINT(*-virtual-class-destructor): it is final.
class scheduler;

/// How long a rank that is leaving still waits for the others.
inline constexpr seconds parting_grace{1};

inline text timeout_advice(seconds limit) {
  return concat(
      {"The limit of ", seconds_text(limit.count()), " is config::timeout (HVCORE_TIMEOUT)."});
}

}  // namespace detail

/// Every wait of a backend for other ranks goes through this, which makes it cheap, bounded and
/// explained. The communicator owns it.
class watchdog {
 public:
  /// Its limit is `start_timeout` until a communicator has connected.
  [[gnu::cold]] explicit watchdog(const config& settings)
      : log_(settings.log_level, settings.log),
        warning_(settings.stall_warning),
        timeout_(settings.timeout),
        start_timeout_(settings.start_timeout) {
    for (const seconds limit : {warning_, timeout_, start_timeout_}) {
      if (limit > seconds::zero()) {
        longest_sleep_ = std::clamp(limit / 4, seconds(0.002), longest_sleep_);
      }
    }
  }

  /// Sleeps inside a wait should be no longer than this.
  [[nodiscard]] seconds longest_sleep() const { return longest_sleep_; }

  /// Returns when `done()` holds. It polls briefly, then alternates with `rest(time waited)`, which
  /// should sleep, and should throw if the wait has become hopeless. `absent()` returns the ranks
  /// being waited for as a std::vector<int>, empty if unknown, or this rank for its GPU; it is
  /// called only for a report. Logs a stall, and throws timeout_error at the limit.
  template <class Done, class Rest, class Absent>
  void wait_until(const Done& done, const Rest& rest, const Absent& absent) const {
    if (!detail::spin_until(spin_, done)) {
      wait_slowly(done, rest, absent);
    }
  }

  /// The same, without the brief polling.
  [[gnu::cold, gnu::noinline]] void wait_slowly(
      detail::function_ref<bool()> done, detail::function_ref<void(seconds)> rest,
      detail::function_ref<std::vector<int>()> absent) const {
    const detail::clock::time_point start = detail::clock::now();
    bool warned = false;
    for (seconds waited{}; !done(); waited = detail::clock::now() - start) {
      if (needs_report(waited, warned)) {
        report(waited, absent());
        warned = true;
      }
      rest(waited);
    }
  }

  /// Calls `rest()` until `awaited()`, a std::vector<int> of ranks, is empty or they are overdue.
  /// Unless this `is_first` of a recovery's waits they get twice as long, since they may themselves
  /// be waiting for an overdue one.
  template <class Awaited, class Rest>
  void wait_for_survivors(bool is_first, const Awaited& awaited, const Rest& rest) const {
    const detail::clock::time_point start = detail::clock::now();
    bool warned = false;
    for (std::vector<int> late = awaited(); !late.empty(); late = awaited()) {
      const seconds waited = detail::clock::now() - start;
      const bool is_overdue = detail::exceeds(waited, start_timeout_ * (is_first ? 1 : 2));
      if (is_overdue || (detail::exceeds(waited, warning_) && !std::exchange(warned, true))) {
        log_(log_level::warning,
             detail::concat({"stall: waited ", detail::seconds_text(waited.count()), " for ",
                             detail::rank_list(late), " to call shrink()",
                             is_overdue ? ", which is the limit, config::start_timeout" : ""}));
      }
      if (is_overdue) {
        return;
      }
      rest();
    }
  }

  void log(log_level level, std::string_view line) const { log_(level, line); }

 private:
  friend class detail::engine;
  friend class detail::scheduler;

  [[nodiscard]] seconds limit() const { return starting_ ? start_timeout_ : timeout_; }

  [[nodiscard]] bool is_parting(seconds waited) const {
    return waited >= detail::parting_grace && hurried_.load(std::memory_order_relaxed) != 0;
  }

  [[nodiscard]] bool needs_report(seconds waited, bool warned) const {
    return (!warned && detail::exceeds(waited, warning_)) || detail::exceeds(waited, limit()) ||
           is_parting(waited);
  }

  [[gnu::cold]] void report(seconds waited, const std::vector<int>& absent) const {
    using detail::concat;
    detail::text who = absent.empty() ? "the other ranks" : detail::rank_list(absent);
    if (!starting_ && absent.size() == 1 && absent.front() == rank_) {
      who = "its own GPU, behind the stream that produces the tensor,";
    }
    const detail::text what =
        starting_ ? concat({"waited ", detail::seconds_text(waited.count()), " for ", who,
                            " to start and connect"})
                  : concat({"rank ", rank_, " waited ", detail::seconds_text(waited.count()),
                            " for ", who, " in the middle of a collective"});
    if (detail::exceeds(waited, limit())) {
      const detail::text advice = starting_
                                      ? "The limit is config::start_timeout (HVCORE_START_TIMEOUT)."
                                      : detail::timeout_advice(timeout_);
      detail::raise<timeout_error>({"timeout: ", what, ". ", advice});
    }
    if (is_parting(waited)) {
      detail::raise<timeout_error>({what, ", and then left because it was shutting down"});
    }
    log_(log_level::warning, concat({"stall: ", what}));
  }

  detail::logger log_;
  seconds warning_;
  seconds timeout_;
  seconds start_timeout_;
  seconds longest_sleep_{0.1};
  detail::spin_policy spin_;
  int rank_ = 0;
  bool starting_ = true;
  std::atomic<int> hurried_ = 0;  // Threads that are leaving and will not wait long.
};

}  // namespace hvcore
