#pragma once

#include <pthread.h>

#include <csignal>
#include <utility>

#include <hvcore/platform/file.hpp>

namespace hvcore::detail {

/// Value-initialised, it is no thread's.
using thread_id = pthread_t;

inline thread_id this_thread_id() {
  return ::pthread_self();
}

/// As std::jthread, at a fraction of the time to compile.
class joining_thread {
 public:
  joining_thread() = default;

  /// Throws resource_error if the system has no more threads.
  template <class Body>
  explicit joining_thread(Body body) {
    const auto run = [](void* argument) noexcept -> void* {
      const Body own = *static_cast<Body*>(argument);
      delete static_cast<Body*>(argument);
      own();
      return nullptr;
    };
    auto* const argument = new Body(body);
    if (const int code = ::pthread_create(&id_, nullptr, run, argument); code != 0) {
      delete argument;
      raise<resource_error>({"cannot start a thread: ", system_message(code)});
    }
  }

  joining_thread(joining_thread&& other) noexcept : id_(std::exchange(other.id_, {})) {}

  joining_thread& operator=(joining_thread other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }

  ~joining_thread() {
    if (*this) {
      ::pthread_join(id_, nullptr);
    }
  }

  explicit operator bool() const { return id_ != thread_id{}; }
  [[nodiscard]] thread_id id() const { return id_; }

  /// For debuggers and `top`.
  void set_name(const char* name) const { ::pthread_setname_np(id_, name); }

 private:
  thread_id id_{};
};

/// Blocks every signal in this thread for a while. A thread started meanwhile keeps them blocked,
/// so the application's handlers never run on it.
class blocked_signals {
 public:
  blocked_signals() {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }

  blocked_signals(const blocked_signals&) = delete;
  blocked_signals& operator=(const blocked_signals&) = delete;
  ~blocked_signals() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

/// For calls into a library that writes to sockets without MSG_NOSIGNAL. A broken pipe is then only
/// an error, and the application's handling of SIGPIPE stays as it is.
class discarded_sigpipe {
 public:
  discarded_sigpipe() {
    ::sigemptyset(&pipe_);
    ::sigaddset(&pipe_, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &pipe_, &previous_);
  }

  discarded_sigpipe(const discarded_sigpipe&) = delete;
  discarded_sigpipe& operator=(const discarded_sigpipe&) = delete;

  ~discarded_sigpipe() {
    if (::sigismember(&previous_, SIGPIPE) == 0) {
      const timespec at_once{};
      ::sigtimedwait(&pipe_, nullptr, &at_once);
      ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr);
    }
  }

 private:
  sigset_t pipe_{};
  sigset_t previous_{};
};

}  // namespace hvcore::detail
