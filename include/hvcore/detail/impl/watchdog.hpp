// Defines what <hvcore/watchdog.hpp> declares: the slow path of a wait, and its reports.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/detail/os/suspension.hpp>
#include <hvcore/detail/support/shutdown_counter.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore {

[[gnu::cold]] HVCORE_INLINE watchdog::watchdog(const config& settings)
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

HVCORE_INLINE bool watchdog::outlasts_shutdown(seconds waited) const {
  return waited >= detail::shutdown_grace && shutting_down_ != nullptr &&
         shutting_down_->threads.load(std::memory_order_relaxed) != 0;
}

[[gnu::cold]] HVCORE_INLINE void watchdog::report(seconds waited,
                                                  const std::vector<int>& absent) const {
  using detail::concat;
  std::string who = absent.empty() ? "the other ranks" : detail::rank_list(absent);
  if (!starting_ && absent.size() == 1 && absent.front() == rank_) {
    who = "its own GPU, behind the stream that produces the tensor,";
  }
  const std::string what =
      starting_ ? concat({"waited ", detail::seconds_text(waited.count()), " for ", who,
                          " to start and connect"})
                : concat({"rank ", rank_, " waited ", detail::seconds_text(waited.count()), " for ",
                          who, " in the middle of a collective"});
  if (detail::exceeds(waited, limit())) {
    const std::string advice = starting_
                                   ? "The limit is config::start_timeout (HVCORE_START_TIMEOUT)."
                                   : detail::timeout_advice(timeout_);
    detail::raise<timeout_error>({"timeout: ", what, ". ", advice});
  }
  if (outlasts_shutdown(waited)) {
    detail::raise<timeout_error>({what, ", and then left because it was shutting down"});
  }
  log_(log_level::warning, concat({"stall: ", what, subgroup_note_}));
}

[[gnu::noinline]] HVCORE_INLINE void watchdog::wait_slowly(
    detail::function_ref<bool()> done, detail::function_ref<void(seconds)> rest,
    detail::function_ref<std::vector<int>()> absent) const {
  detail::wait_stopwatch stopwatch;
  bool warned = false;
  for (seconds waited{}; !done(); waited = stopwatch.read(limit())) {
    const bool needs_warning = !warned && detail::exceeds(waited, warning_);
    if (needs_warning || detail::exceeds(waited, limit()) || outlasts_shutdown(waited)) {
      report(waited, absent());
      warned = true;
    }
    rest(waited);
  }
}

[[gnu::cold]] HVCORE_INLINE void watchdog::wait_or_give_up(
    bool is_first, detail::function_ref<std::vector<int>()> awaited,
    detail::function_ref<void()> rest) const {
  detail::wait_stopwatch stopwatch;
  bool warned = false;
  for (std::vector<int> late = awaited(); !late.empty(); late = awaited()) {
    const seconds waited = stopwatch.read(start_timeout_);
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

}  // namespace hvcore
