// Waiting for input on many sockets at once, with epoll.
#pragma once

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/os/file.hpp>

namespace hvcore::detail {

/// A set of descriptors, on which a thread can sleep until one is readable or wake() is called.
class poller {
 public:
  poller()
      : set_(::epoll_create1(EPOLL_CLOEXEC)),
        wake_event_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!set_ || !wake_event_) {
      raise_errno("make a set of descriptors to wait for");
    }
  }

  /// Adds a descriptor to the set. for_each_readable() reports it by its `label`.
  void watch(int descriptor, int label) const {
    epoll_event wanted{.events = EPOLLIN, .data{.fd = label}};
    if (::epoll_ctl(set_.get(), EPOLL_CTL_ADD, descriptor, &wanted) != 0) {
      raise_errno("watch a socket");
    }
  }

  void unwatch(int descriptor) const {
    ::epoll_ctl(set_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
  }

  /// Ends the current sleep, or else the next one. Any thread may call it.
  void wake() const { ::eventfd_write(wake_event_.get(), 1); }

  /// Sleeps for at most `limit`. The events of `others` end the sleep too. This function appends to
  /// that list, so that a caller who keeps the list causes no allocation.
  void sleep(std::chrono::duration<double> limit, std::vector<pollfd>& others) const {
    const auto nanoseconds = static_cast<long>(limit.count() * 1e9);
    const timespec relative{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    others.push_back({set_.get(), POLLIN, 0});
    others.push_back({wake_event_.get(), POLLIN, 0});
    ::ppoll(others.data(), others.size(), &relative, nullptr);
    if (eventfd_t count = 0; others.back().revents != 0) {
      ::eventfd_read(wake_event_.get(), &count);
    }
  }

  /// Calls `visit(label)` for each readable descriptor, without blocking. `visit` must read all the
  /// input or unwatch the descriptor, or else it may be called again without end.
  template <class Visit>
  void for_each_readable(Visit visit) const {
    std::array<epoll_event, 64> ready{};
    for (std::size_t count = ready.size(); count == ready.size();) {
      const int found = ::epoll_wait(set_.get(), ready.data(), static_cast<int>(ready.size()), 0);
      count = found > 0 ? static_cast<std::size_t>(found) : 0;
      for (const epoll_event& each : std::span(ready).first(count)) {
        visit(int{each.data.fd});
      }
    }
  }

 private:
  file_descriptor set_;
  file_descriptor wake_event_;
};

}  // namespace hvcore::detail
