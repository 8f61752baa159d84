// Assertions for code that runs inside a rank. Catch2's cannot be used there, because they belong
// to one thread of one process. These throw, so the rank fails and its launcher reports that.
#pragma once

#include <concepts>
#include <initializer_list>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace test {

using where = std::source_location;

[[noreturn]] inline void fail(std::string_view what, const where& at = where::current()) {
  throw std::logic_error(std::string(at.file_name()) + ":" + std::to_string(at.line()) + ": " +
                         std::string(what));
}

inline void expect(bool holds, const where& at = where::current()) {
  if (!holds) {
    fail("an expectation does not hold", at);
  }
}

/// Compares two numbers by value. Neither is narrowed to the type of the other.
template <class A, class B>
bool are_equal_numbers(A a, B b) {
  if constexpr (std::integral<A> && std::integral<B>) {
    return std::cmp_equal(+a, +b);  // The plus promotes bool and char, which cmp_equal rejects.
  } else {
    return static_cast<long double>(a) == static_cast<long double>(b);
  }
}

template <class A, class B>
void expect_equal(const A& actual, const B& wanted, const where& at = where::current()) {
  if constexpr (std::is_arithmetic_v<A> && std::is_arithmetic_v<B>) {
    if (!are_equal_numbers(actual, wanted)) {
      fail("got " + std::to_string(actual) + ", wanted " + std::to_string(wanted), at);
    }
  } else if (!(actual == wanted)) {
    fail("two values differ", at);
  }
}

using phrases = std::initializer_list<std::string_view>;

inline void expect_mentions(std::string_view message, phrases wanted,
                            const where& at = where::current()) {
  for (const std::string_view phrase : wanted) {
    // NOLINTNEXTLINE(readability-container-contains)
    if (message.find(phrase) == std::string_view::npos) {
      fail("\"" + std::string(phrase) + "\" is not in: " + std::string(message), at);
    }
  }
}

/// Returns the `Error` that `action` must throw, whose message must contain all of `wanted`.
template <class Error, class Action>
Error expect_error(const Action& action, phrases wanted = {}, const where& at = where::current()) {
  try {
    static_cast<void>(action());
  } catch (const Error& thrown) {
    expect_mentions(thrown.what(), wanted, at);
    return thrown;
  }
  fail("nothing was thrown", at);
}

}  // namespace test
