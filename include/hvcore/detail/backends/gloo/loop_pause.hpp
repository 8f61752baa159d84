// Keeps Gloo's event loop asleep while another thread posts transfers.
#pragma once

#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/loop.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <chrono>
#include <exception>
#include <mutex>

#include <hvcore/detail/os/file.hpp>

namespace hvcore::detail::gloo {

/// Gloo's loop spins while another thread holds the lock of a connection. If the loop has taken the
/// core from that thread, it spins for a whole time slice of some milliseconds. While this object
/// is locked, the loop sleeps instead. That affects only speed, and guards no data.
///
/// Posting from the loop itself would be unsafe. A failed post closes its connection, and Gloo
/// aborts the process if the loop has already fetched an event for that connection.
class loop_pause final : private ::gloo::transport::tcp::Handler {
 public:
  /// `device` must outlive this object.
  explicit loop_pause(::gloo::transport::tcp::Device& device)
      : device_(device), event_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!event_) {
      raise_errno("make an event for Gloo's thread");
    }
    try {
      device_.registerDescriptor(event_.get(), EPOLLIN, this);
    } catch (const std::exception& problem) {
      raise<backend_error>({"Gloo cannot watch an event: ", problem.what()});
    }
  }

  loop_pause(const loop_pause&) = delete;
  loop_pause& operator=(const loop_pause&) = delete;

  /// Gloo returns from this call once its loop can no longer be using this object.
  ~loop_pause() override { device_.unregisterDescriptor(event_.get(), this); }

  void lock() {
    mutex_.lock();
    ::eventfd_write(event_.get(), 1);
  }

  void unlock() {
    eventfd_t count = 0;
    ::eventfd_read(event_.get(), &count);
    mutex_.unlock();
  }

 private:
  // Depending on the version of Gloo, one of these two overrides the function of Handler.
#pragma GCC diagnostic push
#if defined(__clang__)
#pragma GCC diagnostic ignored "-Winconsistent-missing-override"
#endif
  // NOLINTBEGIN(*-use-override, readability-identifier-naming)
  void handleEvents(int /*events*/) { sleep(); }
  void handleEvents(::gloo::transport::tcp::Loop& /*loop*/, int /*events*/) { sleep(); }
  // NOLINTEND(*-use-override, readability-identifier-naming)
#pragma GCC diagnostic pop

  /// The sleep must be limited, because a post that fails waits for the loop's next turn.
  void sleep() { const std::unique_lock lock(mutex_, std::chrono::milliseconds(1)); }

  ::gloo::transport::tcp::Device& device_;
  file_descriptor event_;
  std::timed_mutex mutex_;
};

}  // namespace hvcore::detail::gloo
