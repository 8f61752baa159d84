// The kinds of value that a setting can have. Each format points to a field of `config`, and knows
// how to read the field's value from the environment, check its range and show it in a message.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <hvcore/detail/support/environment.hpp>
#include <hvcore/detail/support/floating_point.hpp>
#include <hvcore/error.hpp>
#include <hvcore/log.hpp>

namespace hvcore {

// With header-only compilation, config.hpp includes this file, so this file cannot include it.
struct config;

namespace detail {

/// A pointer to a member of config. Without the alias, nvcc would pass such a declaration on to the
/// host compiler with parentheses that draw a warning.
template <class Value>
using config_field = Value config::*;

/// The environment variables of one setting.
struct setting_variables {
  const char* own;
  const char* horovod = nullptr;  ///< This is null if Horovod has no such setting.

  /// Returns hvcore's variable if it is set, and otherwise Horovod's.
  [[nodiscard, gnu::cold]] variable read() const {
    return horovod == nullptr ? variable(own) : variable(own).or_else(horovod);
  }
};

/// A count or a size in bytes.
struct number_format {
  config_field<std::size_t> field;
  std::size_t fallback;
  bool is_bytes = false;  ///< A size in bytes may have a unit, such as KiB.
  std::size_t smallest = 0;
  std::size_t largest = SIZE_MAX;
  bool also_allows_zero = false;

  [[nodiscard, gnu::cold]] std::size_t read(const setting_variables& names) const {
    const variable given = names.read();
    return is_bytes ? given.as_bytes(fallback) : given.as_count(fallback);
  }

  [[gnu::cold]] void check(std::size_t value, std::string_view label) const {
    if (value < smallest && (value != 0 || !also_allows_zero)) {
      raise<usage_error>({label, " is ", value, "; expected ", also_allows_zero ? "0 or " : "",
                          "at least ", smallest});
    }
    if (value > largest) {
      raise<usage_error>({label, " is ", value, "; the limit is ", largest});
    }
  }

  static std::string show(std::size_t value) { return concat({value}); }
};

/// A time that is not negative.
struct time_format {
  using duration = std::chrono::duration<double>;

  config_field<duration> field;
  duration fallback;

  /// The unit of a bare number in Horovod's variable. In hvcore's variable it is always a second.
  duration horovod_unit{1};

  /// Whether HOROVOD_STALL_CHECK_DISABLE sets the time to zero. hvcore's variable overrides that.
  bool is_stall_limit = false;

  [[nodiscard, gnu::cold]] duration read(const setting_variables& names) const {
    if (const variable own(names.own); own.is_set()) {
      return duration(own.as_seconds(fallback.count()));
    }
    if (is_stall_limit && variable("HOROVOD_STALL_CHECK_DISABLE").as_switch(false)) {
      return duration::zero();
    }
    return duration(names.read().as_seconds(fallback.count(), horovod_unit.count()));
  }

  [[gnu::cold]] static void check(duration value, std::string_view label) {
    constexpr double thirty_years = 1e9;  // This fits well in a clock's 64-bit nanoseconds.
    if (is_nan(value.count()) || value.count() < 0 || value.count() > thirty_years) {
      raise<usage_error>({label, " is ", value.count(), " s; expected 0 to 1e9 s"});
    }
  }

  static std::string show(duration value) { return concat({value.count(), " s"}); }
};

/// A setting that is on or off.
struct switch_format {
  config_field<bool> field;
  bool fallback;

  [[nodiscard]] bool read(const setting_variables& names) const {
    return names.read().as_switch(fallback);
  }

  static std::string show(bool value) { return value ? "on" : "off"; }
};

/// The path of a file. It is empty by default.
struct path_format {
  config_field<std::string> field;

  /// A value of the variable that is not a path, and stands for the default.
  std::string_view word_for_none{};

  [[nodiscard]] std::string read(const setting_variables& names) const {
    const std::string_view path = names.read().value();
    return std::string(path == word_for_none ? std::string_view() : path);
  }

  static std::string show(std::string_view value) { return in_quotes(value); }
};

/// A level of the log.
struct level_format {
  config_field<log_level> field;
  log_level fallback;

  [[nodiscard]] log_level read(const setting_variables& names) const {
    const variable given = names.read();
    return given.is_set() ? given.as_enum(spellings_of, "info, warning, error or off") : fallback;
  }

  static std::string show(log_level value) {
    const std::string_view spellings = spellings_of(value);
    return std::string(spellings.substr(0, spellings.find(' ')));
  }

 private:
  /// Returns the level's name, followed by the names of the Horovod levels that map to it.
  static std::string_view spellings_of(log_level level) {
    switch (level) {
      case log_level::info:
        return "info trace debug";
      case log_level::warning:
        return "warning warn";
      case log_level::error:
        return "error fatal";
      case log_level::off:
        return "off";
    }
    return {};
  }
};

/// Holds one of the formats. A std::variant would do, but it measurably slows the compilation of
/// every file in a header-only build.
class any_format {
 public:
  // NOLINTBEGIN(*-explicit-*): a row of the table names only the format itself.
  constexpr any_format(number_format format) : kind_(kind::number), number_(format) {}
  constexpr any_format(time_format format) : kind_(kind::time), time_(format) {}
  constexpr any_format(switch_format format) : kind_(kind::on_or_off), switch_(format) {}
  constexpr any_format(path_format format) : kind_(kind::path), path_(format) {}
  constexpr any_format(level_format format) : kind_(kind::level), level_(format) {}
  // NOLINTEND(*-explicit-*)

  /// Calls `visitor` with the format.
  template <class Visitor>
  void visit(Visitor visitor) const {
    switch (kind_) {
      case kind::number:
        return visitor(number_);
      case kind::time:
        return visitor(time_);
      case kind::on_or_off:
        return visitor(switch_);
      case kind::path:
        return visitor(path_);
      case kind::level:
        return visitor(level_);
    }
  }

  /// Returns the format if it is a `Format`, and otherwise null.
  template <class Format>
  [[nodiscard]] const Format* get_if() const {
    constexpr kind wanted = any_format(Format{}).kind_;
    // All members of a union have the same address.
    return kind_ == wanted ? reinterpret_cast<const Format*>(&number_) : nullptr;
  }

 private:
  enum class kind : std::uint8_t { number, time, on_or_off, path, level };

  kind kind_;
  union {
    number_format number_;
    time_format time_;
    switch_format switch_;
    path_format path_;
    level_format level_;
  };
};

}  // namespace detail
}  // namespace hvcore
