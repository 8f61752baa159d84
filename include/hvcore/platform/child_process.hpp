#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <utility>

#include <hvcore/platform/file.hpp>

namespace hvcore::detail {

/// A forked copy of this process. It dies with this object, and with the thread that made it.
class child_process {
 public:
  /// Runs `body` in the child, which then exits with its result and runs no exit handlers.
  template <class Body>
  explicit child_process(const Body& body) {
    const pid_t parent = ::getpid();
    std::fflush(nullptr);  // Or the child would print the parent's buffered output again.
    pid_ = ::fork();
    if (pid_ < 0) {
      raise_errno("start a process");
    }
    if (pid_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      run_and_exit(parent, body);
    }
  }

  child_process(child_process&& other) noexcept
      : pid_(std::exchange(other.pid_, -1)), ended_(other.ended_), status_(other.status_) {}

  child_process& operator=(child_process&&) = delete;

  ~child_process() {
    if (pid_ > 0 && !has_ended()) {
      ::kill(pid_, SIGKILL);
      reap(0);
    }
  }

  [[nodiscard]] pid_t pid() const { return pid_; }

  bool has_ended() { return reap(WNOHANG); }

  /// Stands for the status if the application ignores SIGCHLD, or has reaped the child itself.
  static constexpr int unknown_status = -1;

  /// waitpid's status, once the child has ended.
  [[nodiscard]] int status() const { return status_; }

 private:
  template <class Body>
  [[noreturn]] static void run_and_exit(pid_t parent, const Body& body) noexcept {
    // The parent may have died before the request to follow it took effect.
    const int code = ::getppid() == parent ? body() : 1;
    std::fflush(nullptr);
    ::_exit(code);
  }

  bool reap(int flags) {
    // Failure means that there is no such child any more.
    ended_ = ended_ || retry_interrupted([&] { return ::waitpid(pid_, &status_, flags); }) != 0;
    return ended_;
  }

  pid_t pid_ = -1;
  bool ended_ = false;
  int status_ = unknown_status;
};

}  // namespace hvcore::detail
