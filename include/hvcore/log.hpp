// The levels of hvcore's log, and the type of a function that receives its lines.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/detail/support/text.hpp>

namespace hvcore {

/// The severity of a log line. As `config::log_level`, it is the least severity that is logged.
enum class log_level : std::uint8_t {
  info,     ///< The line explains what hvcore does, and needs no action.
  warning,  ///< The line reports a likely problem, such as a stall, while the job goes on.
  error,    ///< The line reports a failure.
  off,      ///< No line has this level. As a setting, it drops all lines.
};

/// A function that receives each log line, without a final newline. Any thread may call it, also
/// several at once. It must not call the communicator. An exception that it throws is ignored.
using log_sink = std::function<void(log_level, std::string_view)>;

namespace detail {

/// Returns a number that is larger for a more severe level.
constexpr int severity_of(log_level level) {
  switch (level) {
    case log_level::info:
      return 0;
    case log_level::warning:
      return 1;
    case log_level::error:
      return 2;
    case log_level::off:
      break;
  }
  return 3;
}

/// Sends the lines that reach a threshold to a sink, or to standard error if the sink is empty.
class logger {
 public:
  logger(log_level threshold, log_sink sink) : threshold_(threshold), sink_(std::move(sink)) {}

  [[gnu::cold, gnu::noinline]] void operator()(log_level level,
                                               std::string_view line) const noexcept {
    if (severity_of(level) < severity_of(threshold_)) {
      return;
    }
    try {
      if (sink_) {
        sink_(level, line);
      } else {
        // The line goes out in one write, so that the lines of several ranks do not interleave.
        const std::string whole = concat({"hvcore: ", line, "\n"});
        std::fwrite(whole.data(), 1, whole.size(), stderr);
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): a broken log must not fail a collective.
    }
  }

 private:
  log_level threshold_;
  log_sink sink_;
};

}  // namespace detail
}  // namespace hvcore
