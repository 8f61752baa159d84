// Reads environment variables as people type them. Case, surrounding spaces, quotes and a stray
// carriage return are ignored.
#pragma once

#include <charconv>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>

#include <hvcore/detail/support/floating_point.hpp>
#include <hvcore/error.hpp>

namespace hvcore::detail {

/// Changes only the letters of ASCII, whatever the locale is.
[[gnu::cold]] inline std::string to_lower_case(std::string_view text) {
  std::string lower_case = concat({text});
  for (char& c : lower_case) {
    c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return lower_case;
}

/// Returns `text` without the white space at its ends.
inline std::string_view trim(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(spaces);
  if (first == std::string_view::npos) {
    return {};
  }
  return text.substr(first, text.find_last_not_of(spaces) - first + 1);
}

/// Returns whether `word` is one of `words`, which are separated by single spaces.
[[gnu::cold]] inline bool contains_word(std::string_view words, std::string_view word) {
  return word.find(' ') == std::string_view::npos &&
         concat({" ", words, " "}).find(concat({" ", word, " "})) != std::string::npos;
}

/// The value of an environment variable. An empty variable counts as unset. The functions whose
/// names start with `as_` throw usage_error, which names the variable, if the value is malformed.
/// The object points into the environment, so it must not outlive a change of the variable.
class variable {
 public:
  /// The words that stand for one value. They are in lower case, and separated by spaces.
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

  /// Returns this variable if it is set, and otherwise the variable named `other`.
  [[nodiscard]] variable or_else(const char* other) const {
    return is_set() ? *this : variable(other);
  }

  /// Returns whether the value is one of `spellings`, which are written as those of a `meaning`.
  [[nodiscard]] bool is_one_of(std::string_view spellings) const {
    return is_set() && is_spelt_as(text_, spellings);
  }

  [[nodiscard]] std::size_t as_count(std::size_t fallback) const {
    return is_set() ? whole(quantity(1, {}, "a whole number")) : fallback;
  }

  [[nodiscard]] std::size_t as_bytes(std::size_t fallback) const {
    if (!is_set()) {
      return fallback;
    }
    const double bytes =
        quantity(1, {{"b", 1}, {"k kb kib", 1 << 10}, {"m mb mib", 1 << 20}, {"g gb gib", 1 << 30}},
                 "a size such as 65536, 64K or 16MiB");
    return whole(bytes);
  }

  /// Returns a time in seconds. A number without a unit is multiplied by `bare_unit`.
  [[nodiscard]] double as_seconds(double fallback, double bare_unit = 1) const {
    if (!is_set()) {
      return fallback;
    }
    return quantity(bare_unit,
                    {{"us", 1e-6},
                     {"ms", 1e-3},
                     {"s sec secs second seconds", 1},
                     {"m min mins minute minutes", 60},
                     {"h hour hours", 3600}},
                    "a time such as 90s, 500ms or 30min");
  }

  [[nodiscard]] bool as_switch(bool fallback) const {
    if (!is_set()) {
      return fallback;
    }
    return as_choice({{"1 true on yes", 1}, {"0 false off no", 0}}, "1 or 0") != 0;
  }

  /// Returns the value of the choice that the variable names. `expected` lists the choices for the
  /// error message.
  [[nodiscard]] double as_choice(std::initializer_list<meaning> choices,
                                 std::string_view expected) const {
    return look_up(text_, choices, expected);
  }

  /// Returns the enumerator that the variable names. `spellings_of` is called with every value of
  /// the underlying type, and returns nothing for one that is not an enumerator. If it is a switch,
  /// the compiler reports a missing enumerator, and their order does not matter.
  template <class Enum>
    requires std::same_as<std::underlying_type_t<Enum>, std::uint8_t>
  [[nodiscard, gnu::cold]] Enum as_enum(std::string_view (*spellings_of)(Enum),
                                        std::string_view expected) const {
    for (int number = 0; number <= UINT8_MAX; ++number) {
      if (is_one_of(spellings_of(static_cast<Enum>(number)))) {
        return static_cast<Enum>(number);
      }
    }
    reject(expected);
  }

 private:
  [[noreturn, gnu::cold]] void reject(std::string_view expected) const {
    raise<usage_error>({name_, " is ", in_quotes(text_), "; expected ", expected});
  }

  [[gnu::cold]] static bool is_spelt_as(std::string_view word, std::string_view spellings) {
    return contains_word(spellings, to_lower_case(word));
  }

  [[nodiscard, gnu::cold]] double look_up(std::string_view word,
                                          std::initializer_list<meaning> choices,
                                          std::string_view expected) const {
    for (const meaning& choice : choices) {
      if (is_spelt_as(word, choice.spellings)) {
        return choice.value;
      }
    }
    reject(expected);
  }

  /// Parses a number that is not negative, and multiplies it by the unit that follows it.
  [[nodiscard, gnu::cold]] double quantity(double bare_unit, std::initializer_list<meaning> units,
                                           std::string_view expected) const {
    double number = 0;
    const char* const start = text_.data() + (text_.front() == '+' ? 1 : 0);
    const auto [end, problem] = std::from_chars(start, text_.data() + text_.size(), number);
    if (problem != std::errc{} || !is_finite(number) || number < 0) {
      reject(expected);
    }
    const std::string_view unit = trim(text_.substr(static_cast<std::size_t>(end - text_.data())));
    return number * (unit.empty() ? bare_unit : look_up(unit, units, expected));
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
