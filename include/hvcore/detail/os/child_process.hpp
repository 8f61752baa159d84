// Forks a process and owns it.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <utility>

#include <hvcore/detail/os/file.hpp>

namespace hvcore::detail {

/// A forked copy of this process. It is killed when this object is destroyed, and also when the
/// thread that made it ends.
class child_process {
 public:
  /// Runs `body` in the child, which then exits with the result as its status. The child runs no
  /// exit handlers and no destructors, because those belong to the parent.
  template <class Body>
  explicit child_process(const Body& body) {
    const pid_t parent = ::getpid();
    // Without this, the child would print the parent's buffered output a second time.
    std::fflush(nullptr);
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

  /// Returns whether the child has ended, and reaps it if so. It does not block.
  bool has_ended() { return reap(WNOHANG); }

  /// This is the status if the application ignores SIGCHLD or has reaped the child itself.
  static constexpr int unknown_status = -1;

  /// Returns the status that waitpid gave, once has_ended() is true.
  [[nodiscard]] int status() const { return status_; }

 private:
  template <class Body>
  [[noreturn]] static void run_and_exit(pid_t parent, const Body& body) noexcept {
    // The parent may have died before PR_SET_PDEATHSIG took effect.
    const int code = ::getppid() == parent ? body() : 1;
    std::fflush(nullptr);
    ::_exit(code);
  }

  bool reap(int flags) {
    // If waitpid fails, the child does not exist any more, so that too counts as its end.
    ended_ = ended_ || retry_interrupted([&] { return ::waitpid(pid_, &status_, flags); }) != 0;
    return ended_;
  }

  pid_t pid_ = -1;
  bool ended_ = false;
  int status_ = unknown_status;
};

}  // namespace hvcore::detail
