// Lets a test read what a communicator logs.
#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/log.hpp>

namespace test {

/// Keeps the lines that are sent to its sink.
class log_capture {
 public:
  hvcore::log_sink sink() {
    return [this](hvcore::log_level, std::string_view line) {
      const std::lock_guard lock(mutex_);
      lines_.emplace_back(line);
    };
  }

  std::vector<std::string> lines() {
    const std::lock_guard lock(mutex_);
    return lines_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> lines_;
};

}  // namespace test
