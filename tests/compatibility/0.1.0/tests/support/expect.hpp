// Assertions for code that runs inside a rank. Catch2's are bound to one thread of one process;
// these throw, which fails the rank, and spawn() or the launcher passes that on.
#pragma once

#include <concepts>
#include <initializer_list>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>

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

template <class A, class B>
void expect_equal(const A& actual, const B& wanted, const where& at = where::current()) {
  if (actual == static_cast<A>(wanted)) {
    return;
  }
  if constexpr (std::is_arithmetic_v<A>) {
    fail("got " + std::to_string(actual) + ", wanted " + std::to_string(wanted), at);
  } else {
    fail("two values differ", at);
  }
}

using phrases = std::initializer_list<std::string_view>;

inline void expect_mentions(std::string_view message, phrases wanted,
                            const where& at = where::current()) {
  for (const std::string_view phrase : wanted) {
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
