// Threads, and guards that keep hvcore from interfering with the application's signals.
#pragma once

#include <pthread.h>
#include <sys/prctl.h>

#include <csignal>
#include <utility>

#include <hvcore/detail/os/file.hpp>
#include <hvcore/detail/os/library.hpp>

namespace hvcore::detail {

/// A value-initialised thread_id belongs to no thread.
using thread_id = pthread_t;

inline thread_id this_thread_id() {
  return ::pthread_self();
}

/// Makes the calling thread's timed waits end on time. The kernel otherwise lets them run 50 µs
/// late.
inline void drop_timer_slack() {
  ::prctl(PR_SET_TIMERSLACK, 1UL, 0UL, 0UL, 0UL);
}

/// A thread that its destructor joins. It is like std::jthread, but compiles in a fraction of the
/// time.
class joining_thread {
 public:
  joining_thread() = default;

  /// Runs a copy of `body` on a new thread. Throws resource_error if it cannot start one.
  template <class Body>
  explicit joining_thread(Body body) {
    void* (*const run)(void*) = [](void* argument) noexcept -> void* {
      const Body own = *static_cast<Body*>(argument);
      delete static_cast<Body*>(argument);
      own();
      return nullptr;
    };
    keep_loaded(run);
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

  /// Sets the name that debuggers and `top` show.
  void set_name(const char* name) const { ::pthread_setname_np(id_, name); }

 private:
  thread_id id_{};
};

/// Blocks every signal in the calling thread while it exists. A thread that is started meanwhile
/// inherits the mask, so the application's handlers never run on that thread.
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

/// Discards any SIGPIPE that the calling thread raises while it exists. It guards calls into a
/// library that writes to sockets without MSG_NOSIGNAL. A broken pipe is then only an error code,
/// and the application's own handling of SIGPIPE is left as it is.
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
