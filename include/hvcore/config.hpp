#pragma once

#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>

#include <hvcore/error.hpp>
#include <hvcore/limits.hpp>
#include <hvcore/log.hpp>
#include <hvcore/support/environment.hpp>
#include <hvcore/support/out_of_sight.hpp>

namespace hvcore {

/// Any std::chrono duration converts to this.
using seconds = std::chrono::duration<double>;

namespace detail {
inline constexpr std::size_t default_fusion_threshold = std::size_t{128} << 20;
}  // namespace detail

/// The default of each setting, and the only place that reads its variables.
namespace detail::defaults {

[[gnu::cold]] inline std::size_t fusion_threshold() {
  return variable("HVCORE_FUSION_THRESHOLD")
      .or_else("HOROVOD_FUSION_THRESHOLD")
      .as_bytes(default_fusion_threshold);
}

[[gnu::cold]] inline std::size_t chunk_size() {
  return variable("HVCORE_CHUNK_SIZE").as_bytes(0);
}

[[gnu::cold]] inline bool autotune() {
  return variable("HVCORE_AUTOTUNE").or_else("HOROVOD_AUTOTUNE").as_switch(false);
}

[[gnu::cold]] inline std::size_t cache_capacity() {
  return variable("HVCORE_CACHE_CAPACITY").or_else("HOROVOD_CACHE_CAPACITY").as_count(4096);
}

[[gnu::cold]] inline std::size_t max_pending() {
  return variable("HVCORE_MAX_PENDING").as_count(1 << 20);
}

[[gnu::cold]] inline seconds stall_limit(const char* name, const char* horovod_name,
                                         double fallback) {
  const variable own(name);
  if (!own.is_set() && variable("HOROVOD_STALL_CHECK_DISABLE").as_switch(false)) {
    return seconds::zero();
  }
  return seconds(own.or_else(horovod_name).as_seconds(fallback));
}

[[gnu::cold]] inline seconds stall_warning() {
  return stall_limit("HVCORE_STALL_WARNING", "HOROVOD_STALL_CHECK_TIME_SECONDS", 60);
}

[[gnu::cold]] inline seconds timeout() {
  return stall_limit("HVCORE_TIMEOUT", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 30 * 60);
}

[[gnu::cold]] inline seconds start_timeout() {
  return seconds(variable("HVCORE_START_TIMEOUT").or_else("HOROVOD_START_TIMEOUT").as_seconds(300));
}

[[gnu::cold]] inline bool background_thread() {
  return variable("HVCORE_BACKGROUND_THREAD").as_switch(true);
}

[[gnu::cold]] inline seconds background_delay() {
  const variable own("HVCORE_BACKGROUND_DELAY");
  const double bare_unit = own.is_set() ? 1 : 1e-3;  // Horovod counts milliseconds.
  return seconds(own.or_else("HOROVOD_CYCLE_TIME").as_seconds(1e-3, bare_unit));
}

[[gnu::cold]] inline bool average_over_joined() {
  return variable("HVCORE_AVERAGE_OVER_JOINED").as_switch(false);
}

[[gnu::cold]] inline std::string timeline() {
  const variable path = variable("HVCORE_TIMELINE").or_else("HOROVOD_TIMELINE");
  // Horovod's word for "not until the program asks", which needs no arming here.
  return std::string(path.value() == "DYNAMIC" ? "" : path.value());
}

[[gnu::cold]] inline log_level log_threshold() {
  const variable level = variable("HVCORE_LOG_LEVEL").or_else("HOROVOD_LOG_LEVEL");
  if (!level.is_set()) {
    return log_level::warning;
  }
  const double choice = level.as_choice(
      {{" trace debug info ", 0}, {" warning warn ", 1}, {" error fatal ", 2}, {" off ", 3}},
      "info, warning, error or off");
  return static_cast<log_level>(static_cast<int>(choice));
}

/// The first variable that looks like one of these but is not, or nothing.
[[gnu::cold]] inline std::string_view unknown_variable() {
  constexpr std::string_view prefix = "HVCORE_";
  constexpr std::string_view known =
      " FUSION_THRESHOLD CHUNK_SIZE CACHE_CAPACITY MAX_PENDING STALL_WARNING TIMEOUT START_TIMEOUT"
      " BACKGROUND_THREAD BACKGROUND_DELAY AVERAGE_OVER_JOINED TIMELINE LOG_LEVEL RANK SIZE JOB"
      " AUTOTUNE BACKEND ADDRESS RENDEZVOUS_DIR INTERFACE"
      " ROOT DIR WITH_MPI WITH_GLOO WITH_NCCL ";  // These are for builds.
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "="));
    if (name.starts_with(prefix) &&
        known.find(concat({" ", name.substr(prefix.size()), " "})) == std::string_view::npos) {
      return name;
    }
  }
  return {};
}

}  // namespace detail::defaults

/// The settings of a communicator. A field that is not given takes its value from the environment;
/// a malformed variable throws usage_error. Fields marked "agreed" must be equal on all ranks.
struct config {
  /// Most bytes of separate tensors that share one transfer; 0 turns fusion off. Agreed.
  std::size_t fusion_threshold = detail::out_of_sight(detail::defaults::fusion_threshold);

  /// Most bytes that a backend moves in one step; 0 leaves it to the backend. Agreed.
  std::size_t chunk_size = detail::out_of_sight(detail::defaults::chunk_size);

  /// Whether the first steps try other values for those two, unless they are set. Agreed.
  bool autotune = detail::out_of_sight(detail::defaults::autotune);

  /// How many named calls are remembered, and then negotiated as one bit each. Agreed.
  std::size_t cache_capacity = detail::out_of_sight(detail::defaults::cache_capacity);

  /// Most requests that may be outstanding at once.
  std::size_t max_pending = detail::out_of_sight(detail::defaults::max_pending);

  /// A call that waits this long is reported in the log, once; 0 means never.
  seconds stall_warning = detail::out_of_sight(detail::defaults::stall_warning);

  /// A call that waits this long ends the communicator with timeout_error; 0 means never.
  seconds timeout = detail::out_of_sight(detail::defaults::timeout);

  /// How long ranks wait for each other when they first connect; 0 means for ever.
  seconds start_timeout = detail::out_of_sight(detail::defaults::start_timeout);

  /// Whether requests progress while no thread waits for them.
  bool background_thread = detail::out_of_sight(detail::defaults::background_thread);

  /// How long the background thread lets requests gather. A thread that waits is never delayed.
  seconds background_delay = detail::out_of_sight(detail::defaults::background_delay);

  /// Whether an average divides by all ranks, joined ones too, as Horovod's does. Agreed.
  bool average_over_joined = detail::out_of_sight(detail::defaults::average_over_joined);

  /// A file for the timeline, or empty for none. Agreed.
  std::string timeline = detail::out_of_sight(detail::defaults::timeline);

  /// Lines below this level are dropped.
  hvcore::log_level log_level = detail::out_of_sight(detail::defaults::log_threshold);

  /// Where log lines go; standard error if empty.
  log_sink log{};
};

namespace detail {

inline constexpr std::size_t min_chunk_size = 64;

[[gnu::cold]] inline void check_time(seconds value, const char* setting) {
  constexpr double thirty_years = 1e9;  // Well inside what a clock's 64-bit nanoseconds hold.
  if (__builtin_isnan(value.count()) || value.count() < 0 || value.count() > thirty_years) {
    raise<usage_error>({setting, " is ", value.count(), " s; expected 0 to 1e9 s"});
  }
}

[[gnu::cold]] inline void check(const config& settings) {
  if (settings.chunk_size != 0 && settings.chunk_size < min_chunk_size) {
    raise<usage_error>({"chunk_size (HVCORE_CHUNK_SIZE) is ", settings.chunk_size,
                        "; expected 0 or at least ", min_chunk_size});
  }
  if (settings.cache_capacity > max_cache_capacity) {
    raise<usage_error>({"cache_capacity (HVCORE_CACHE_CAPACITY) is ", settings.cache_capacity,
                        "; the limit is ", max_cache_capacity});
  }
  if (settings.max_pending == 0) {
    raise<usage_error>({"max_pending (HVCORE_MAX_PENDING) is 0; expected at least 1"});
  }
  check_time(settings.stall_warning, "stall_warning (HVCORE_STALL_WARNING)");
  check_time(settings.timeout, "timeout (HVCORE_TIMEOUT)");
  check_time(settings.start_timeout, "start_timeout (HVCORE_START_TIMEOUT)");
  check_time(settings.background_delay, "background_delay (HVCORE_BACKGROUND_DELAY)");
}

/// Whether `waited` is past `limit`, where a limit of zero means never.
inline bool exceeds(seconds waited, seconds limit) {
  return limit > seconds::zero() && waited >= limit;
}

}  // namespace detail
}  // namespace hvcore
