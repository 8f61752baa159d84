// The two files through which a launcher and one process of an elastic job talk to each other.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string>

#include <hvcore/detail/os/file.hpp>
#include <hvcore/detail/os/thread.hpp>
#include <hvcore/detail/support/environment.hpp>

namespace hvcore::detail {

/// Both files are optional. docs/growth.md describes them.
class launcher_files {
 public:
  /// Throws usage_error if the status file cannot be opened.
  launcher_files() : leave_path_(variable("HVCORE_LEAVE_FILE").value()) {
    const std::string path(variable("HVCORE_STATUS_FILE").value());
    if (path.empty()) {
      return;
    }
    constexpr int flags = O_WRONLY | O_APPEND | O_CREAT | O_NONBLOCK | O_CLOEXEC;
    status_ = file_descriptor(::open(path.c_str(), flags, 0666));
    if (!status_) {
      const int code = errno;
      raise<usage_error>(
          {"cannot write to HVCORE_STATUS_FILE, ", in_quotes(path), ": ", system_message(code)});
    }
  }

  [[nodiscard]] bool has_leave_file() const { return !leave_path_.empty(); }

  [[nodiscard]] bool asks_to_leave() const {
    return has_leave_file() && ::access(leave_path_.c_str(), F_OK) == 0;
  }

  /// Appends a line to the status file. A launcher that has stopped reading does not hold up the
  /// job, so a failure is ignored.
  void report(text_pieces words) const {
    if (status_) {
      const std::string line = concat({concat(words), "\n"});
      const discarded_sigpipe guard;
      retry_interrupted([&] { return ::write(status_.get(), line.data(), line.size()); });
    }
  }

 private:
  std::string leave_path_;
  file_descriptor status_;
};

}  // namespace hvcore::detail
