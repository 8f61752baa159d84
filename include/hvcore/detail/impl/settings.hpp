// Defines what <hvcore/config.hpp> and <hvcore/detail/settings/setting.hpp> declare.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>

#include <hvcore/config.hpp>
#include <hvcore/detail/settings/setting.hpp>
#include <hvcore/detail/settings/table.hpp>

namespace hvcore::detail {

/// Finds the row of `field`, which has the format `Format`, and reads the row's variables.
template <class Format, class Value>
[[gnu::cold]] Value read_setting(Value config::* field) {
  for (const setting& row : all_settings()) {
    const auto* const format = row.format.get_if<Format>();
    if (format != nullptr && format->field == field) {
      return format->read(row.variables);
    }
  }
  // The table has as many rows as there are fields, so this takes two rows for the same field.
  raise<usage_error>({"a field of config has no row in the table of settings"});
}

HVCORE_OUT_OF_LINE std::size_t default_of(std::size_t config::* field) {
  return read_setting<number_format>(field);
}

HVCORE_OUT_OF_LINE bool default_of(bool config::* field) {
  return read_setting<switch_format>(field);
}

HVCORE_OUT_OF_LINE seconds default_of(seconds config::* field) {
  return read_setting<time_format>(field);
}

HVCORE_OUT_OF_LINE std::string default_of(std::string config::* field) {
  return read_setting<path_format>(field);
}

HVCORE_OUT_OF_LINE log_level default_of(log_level config::* field) {
  return read_setting<level_format>(field);
}

HVCORE_OUT_OF_LINE void check(const config& settings) {
  for_each_setting([&](const setting& row, const auto& format) {
    // A format without a check accepts every value of its type.
    if constexpr (requires { format.check(settings.*format.field, ""); }) {
      format.check(settings.*format.field, row.label());
    }
  });
}

[[gnu::cold]] inline bool is_known_variable(std::string_view name) {
  for (const setting& row : all_settings()) {
    if (name == row.variables.own) {
      return true;
    }
  }
  // These are not settings. They describe a launch, choose a backend and a network, or are read by
  // a build.
  return contains_word(
      "HVCORE_RANK HVCORE_SIZE HVCORE_JOB "
      "HVCORE_BACKEND HVCORE_ADDRESS HVCORE_RENDEZVOUS_DIR HVCORE_INTERFACE HVCORE_SECRET "
      "HVCORE_GROWTH HVCORE_JOB_HOSTS HVCORE_MIN_SIZE HVCORE_MAX_RESETS HVCORE_ELASTIC_TIMEOUT "
      "HVCORE_ADMISSION_TIMEOUT HVCORE_LEAVE_FILE HVCORE_STATUS_FILE HVCORE_NEEDS_MAJORITY "
      "HVCORE_ROOT HVCORE_DIR HVCORE_WITH_MPI HVCORE_WITH_GLOO HVCORE_WITH_NCCL "
      "HVCORE_WITH_UCX HVCORE_WITH_ONECCL",
      name);
}

[[gnu::cold]] HVCORE_INLINE std::string_view unknown_variable() {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "="));
    if (name.starts_with("HVCORE_") && !is_known_variable(name)) {
      return name;
    }
  }
  return {};
}

}  // namespace hvcore::detail
