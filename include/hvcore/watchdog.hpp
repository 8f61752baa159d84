// The wait loop that backends use. It gives every wait for another rank a stall report and a
// timeout.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <hvcore/config.hpp>
#include <hvcore/detail/os/spin.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/error.hpp>
#include <hvcore/log.hpp>

namespace hvcore {
namespace detail {

class connection;
struct shutdown_counter;

/// How long a rank that is shutting down still waits for the others.
inline constexpr seconds shutdown_grace{1};

/// Returns the sentence that tells a user which setting caused a timeout.
[[gnu::cold]] inline std::string timeout_advice(seconds limit) {
  return concat(
      {"The limit of ", seconds_text(limit.count()), " is config::timeout (HVCORE_TIMEOUT)."});
}

}  // namespace detail

/// A wait loop with a time limit. A backend makes every wait for other ranks through it, so that
/// a short wait is fast, a long one takes little processor time and is reported, and none is
/// endless. It runs on the waiting thread and has no thread of its own. The communicator owns it,
/// and passes it to the backend in backend_context.
class watchdog {
 public:
  /// Copies the time limits and the log from `settings`. The limit of a wait is `start_timeout`
  /// until the communicator has connected, and `timeout` from then on.
  explicit watchdog(const config& settings);

  /// Returns how long a `rest` function may sleep at most, if reports and timeouts are to be on
  /// time.
  [[nodiscard]] seconds longest_sleep() const { return longest_sleep_; }

  /// Returns when `done()` is true. It spins briefly, and then calls `done()` and `rest(waited)` in
  /// alternation, where `waited` is the length of the wait so far. `rest` should sleep, and should
  /// throw if the wait cannot end, as when a rank is lost.
  ///
  /// It logs a warning after config::stall_warning. It throws timeout_error at the limit, or after
  /// one second if the communicator is shutting down. A long suspension of the process does not
  /// count. `absent()` is called only for those messages. It returns the ranks that are being
  /// waited for as an ascending std::vector<int>, which is empty if they are unknown. A list of
  /// only this rank means that the wait is for its own GPU.
  template <class Done, class Rest, class Absent>
  void wait_until(const Done& done, const Rest& rest, const Absent& absent) const {
    if (!detail::spin_until(spin_, done)) {
      wait_slowly(done, rest, absent);
    }
  }

  /// Does what wait_until() does, but does not spin first.
  [[gnu::cold]] void wait_slowly(detail::function_ref<bool()> done,
                                 detail::function_ref<void(seconds)> rest,
                                 detail::function_ref<std::vector<int>()> absent) const;

  /// Waits for the other survivors during a recovery. It calls `rest()`, which should sleep, until
  /// `awaited()` returns an empty std::vector<int> of ranks. After config::start_timeout it logs a
  /// warning and returns, so that the caller can go on without those ranks. Unless this wait
  /// `is_first` in its recovery, the limit is twice as long, because the awaited ranks may
  /// themselves be waiting out the limit for another one.
  template <class Awaited, class Rest>
  void wait_for_survivors(bool is_first, const Awaited& awaited, const Rest& rest) const {
    wait_or_give_up(is_first, [&] { return awaited(); }, [&] { rest(); });
  }

  /// Writes a line to the communicator's log, if config::log_level lets it through.
  void log(log_level level, std::string_view line) const { log_(level, line); }

 private:
  friend class detail::connection;

  void wait_or_give_up(bool is_first, detail::function_ref<std::vector<int>()> awaited,
                       detail::function_ref<void()> rest) const;

  /// Logs a stall, or throws if the wait has lasted too long.
  void report(seconds waited, const std::vector<int>& absent) const;

  [[nodiscard]] seconds limit() const { return starting_ ? start_timeout_ : timeout_; }

  [[nodiscard]] bool outlasts_shutdown(seconds waited) const;

  detail::logger log_;
  seconds warning_;
  seconds timeout_;
  seconds start_timeout_;
  seconds longest_sleep_{0.1};

  // The engine sets these.
  detail::spin_policy spin_;
  int rank_ = 0;
  std::string subgroup_note_;
  bool starting_ = true;
  const detail::shutdown_counter* shutting_down_ = nullptr;  // Null without a communicator.
};

}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/watchdog.hpp>
#endif
