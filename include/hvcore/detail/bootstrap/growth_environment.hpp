// The environment variables by which a launcher lets a job grow, and marks a process as a newcomer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include <hvcore/backend.hpp>
#include <hvcore/detail/support/environment.hpp>

namespace hvcore::detail {

/// Where the newcomers of a job may come from.
enum class growth_scope : std::uint8_t { off, host, network };

constexpr std::string_view name_of(growth_scope scope) {
  switch (scope) {
    case growth_scope::off:
      return "off";
    case growth_scope::host:
      return "host";
    case growth_scope::network:
      return "network";
  }
  return {};
}

/// Throws usage_error if the variable is malformed.
[[gnu::cold]] inline growth_scope growth_from_environment() {
  const variable given("HVCORE_GROWTH");
  return given.is_set() ? given.as_enum<growth_scope>(name_of, "off, host or network")
                        : growth_scope::off;
}

/// Returns whether this process was started in order to enter a job that is already running.
[[gnu::cold]] inline bool is_newcomer_process() {
  return variable("HVCORE_JOB_HOSTS").is_set();
}

/// Returns the value of a variable that counts something, or else `fallback`.
[[gnu::cold]] inline int count_from_environment(const char* name, int fallback) {
  constexpr std::size_t most = std::numeric_limits<int>::max();
  return static_cast<int>(
      std::min(variable(name).as_count(static_cast<std::size_t>(fallback)), most));
}

/// Returns the place that the launcher expects a newcomer to get. The default is not rank 0, so
/// that a newcomer leaves alone what the program reserves for that rank.
[[gnu::cold]] inline topology expected_place() {
  return {.rank = count_from_environment("HVCORE_RANK", 1),
          .size = count_from_environment("HVCORE_SIZE", 2),
          .local_rank = count_from_environment("LOCAL_RANK", 0),
          .local_size = count_from_environment("LOCAL_WORLD_SIZE", 1)};
}

}  // namespace hvcore::detail
