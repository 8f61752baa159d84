// One row of the table of settings, and access to all rows. The rows are in table.hpp.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include <hvcore/detail/settings/formats.hpp>

namespace hvcore::detail {

/// Everything that hvcore knows about one field of `config`.
struct setting {
  /// The name of the field, in C++ and in Python.
  const char* name;

  setting_variables variables;

  /// Whether the ranks compare their values when they connect. They must if the value changes what
  /// they send to each other, or the result of a call.
  bool must_agree = true;

  any_format format;

  /// Returns the way in which messages name the setting, such as "timeout (HVCORE_TIMEOUT)".
  [[nodiscard]] std::string label() const { return concat({name, " (", variables.own, ")"}); }
};

/// Returns a row for each field of `config` except `log`, in the order of the fields.
std::span<const setting> all_settings();

/// Calls `visit(row, format)` for each row. The format has its own type, and
/// `settings.*format.field` is the field that the row describes.
template <class Visitor>
[[gnu::cold]] void for_each_setting(Visitor visit) {
  for (const setting& row : all_settings()) {
    row.format.visit([&](const auto& format) { visit(row, format); });
  }
}

/// Returns the name of the first environment variable that starts with HVCORE_ but means nothing to
/// hvcore, and so is probably misspelt. The result is empty if there is none.
std::string_view unknown_variable();

}  // namespace hvcore::detail
