// Environment variables as people type them: spaces, case and a stray carriage return are ignored.
#pragma once

#include <charconv>
#include <cstddef>
#include <cstdlib>
#include <initializer_list>
#include <string_view>
#include <system_error>

#include <hvcore/error.hpp>

namespace hvcore::detail {

inline std::string_view trim(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(spaces);
  if (first == std::string_view::npos) {
    return {};
  }
  return text.substr(first, text.find_last_not_of(spaces) - first + 1);
}

/// A variable, read once. An empty one counts as unset. A malformed one throws usage_error.
class variable {
 public:
  /// Spellings, each between spaces, and what they stand for.
  struct meaning {
    std::string_view spellings;
    double value;
  };

  [[gnu::cold]] explicit variable(const char* name) : name_(name) {
    if (const char* text = std::getenv(name)) {  // NOLINT(concurrency-mt-unsafe): only read.
      text_ = trim(text);
    }
    // Files of variables, such as Docker's, pass quotes on as part of the value.
    const bool has_quotes = text_.size() >= 2 && text_.front() == text_.back() &&
                            (text_.front() == '"' || text_.front() == '\'');
    if (has_quotes) {
      text_ = trim(text_.substr(1, text_.size() - 2));
    }
  }

  [[nodiscard]] bool is_set() const { return !text_.empty(); }
  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] std::string_view value() const { return text_; }

  /// This variable if it is set, otherwise `other`.
  [[nodiscard]] variable or_else(const char* other) const {
    return is_set() ? *this : variable(other);
  }

  [[nodiscard]] std::size_t as_count(std::size_t fallback) const {
    return is_set() ? whole(quantity({{"  ", 1}}, "a whole number")) : fallback;
  }

  [[nodiscard]] std::size_t as_bytes(std::size_t fallback) const {
    if (!is_set()) {
      return fallback;
    }
    const double bytes = quantity(
        {{"  b ", 1}, {" k kb kib ", 1 << 10}, {" m mb mib ", 1 << 20}, {" g gb gib ", 1 << 30}},
        "a size such as 65536, 64K or 16MiB");
    return whole(bytes);
  }

  /// A number without a unit counts `bare_unit` seconds.
  [[nodiscard]] double as_seconds(double fallback, double bare_unit = 1) const {
    if (!is_set()) {
      return fallback;
    }
    return quantity({{"  ", bare_unit},
                     {" us ", 1e-6},
                     {" ms ", 1e-3},
                     {" s sec secs second seconds ", 1},
                     {" m min mins minute minutes ", 60},
                     {" h hour hours ", 3600}},
                    "a time such as 90s, 500ms or 30min");
  }

  [[nodiscard]] bool as_switch(bool fallback) const {
    if (!is_set()) {
      return fallback;
    }
    return as_choice({{" 1 true on yes ", 1}, {" 0 false off no ", 0}}, "1 or 0") != 0;
  }

  [[nodiscard]] double as_choice(std::initializer_list<meaning> choices,
                                 std::string_view expected) const {
    return look_up(text_, choices, expected);
  }

 private:
  [[noreturn, gnu::cold]] void reject(std::string_view expected) const {
    raise<usage_error>({name_, " is ", in_quotes(text_), "; expected ", expected});
  }

  [[nodiscard, gnu::cold]] double look_up(std::string_view word,
                                          std::initializer_list<meaning> choices,
                                          std::string_view expected) const {
    text spelling = concat({" ", word, " "});
    for (std::size_t i = 0; i < spelling.size(); ++i) {
      char& c = spelling.data()[i];
      c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    }
    for (const meaning& choice : choices) {
      if (word.find(' ') == std::string_view::npos &&
          choice.spellings.find(spelling) != std::string_view::npos) {
        return choice.value;
      }
    }
    reject(expected);
  }

  [[nodiscard, gnu::cold]] double quantity(std::initializer_list<meaning> units,
                                           std::string_view expected) const {
    double number = 0;
    const char* const start = text_.data() + (text_.front() == '+' ? 1 : 0);
    const auto [end, problem] = std::from_chars(start, text_.data() + text_.size(), number);
    if (problem != std::errc{} || !__builtin_isfinite(number) || number < 0) {
      reject(expected);
    }
    const std::string_view unit = trim(text_.substr(static_cast<std::size_t>(end - text_.data())));
    return number * look_up(unit, units, expected);
  }

  [[nodiscard]] std::size_t whole(double number) const {
    if (number > 0x1p53 || number != static_cast<double>(static_cast<std::size_t>(number))) {
      reject("a whole number, at most 2^53");
    }
    return static_cast<std::size_t>(number);
  }

  const char* name_;
  std::string_view text_;
};

}  // namespace hvcore::detail
