#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <string_view>
#include <utility>

#include <hvcore/support/text.hpp>

namespace hvcore {

enum class log_level : std::uint8_t { info, warning, error, off };

/// Receives log lines, on any thread, without a final newline. It must not call the communicator.
using log_sink = std::function<void(log_level, std::string_view)>;

namespace detail {

/// Sends lines at or above a level to a sink, or to standard error if there is none.
class logger {
 public:
  logger(log_level threshold, log_sink sink) : threshold_(threshold), sink_(std::move(sink)) {}

  [[gnu::cold, gnu::noinline]] void operator()(log_level level,
                                               std::string_view line) const noexcept {
    if (level < threshold_) {
      return;
    }
    try {
      if (sink_) {
        sink_(level, line);
      } else {
        // One write, so that lines from several ranks do not interleave.
        const text whole = concat({"hvcore: ", line, "\n"});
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
