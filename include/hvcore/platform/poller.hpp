#pragma once

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <span>

#include <hvcore/platform/file.hpp>

namespace hvcore::detail {

/// Sleeps until one of many descriptors is readable or another thread rings.
class poller {
 public:
  poller() : set_(::epoll_create1(EPOLL_CLOEXEC)), bell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!set_ || !bell_) {
      raise_errno("make a set of descriptors to wait for");
    }
  }

  void watch(int descriptor, int label) const {
    epoll_event wanted{.events = EPOLLIN, .data{.fd = label}};
    if (::epoll_ctl(set_.get(), EPOLL_CTL_ADD, descriptor, &wanted) != 0) {
      raise_errno("watch a socket");
    }
  }

  void forget(int descriptor) const { ::epoll_ctl(set_.get(), EPOLL_CTL_DEL, descriptor, nullptr); }

  /// For any thread. Ends the current sleep, or else the next.
  void ring() const { ::eventfd_write(bell_.get(), 1); }

  void sleep(std::chrono::duration<double> limit) const {
    const auto nanoseconds = static_cast<long>(limit.count() * 1e9);
    const timespec relative{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    std::array<pollfd, 2> both{{{set_.get(), POLLIN, 0}, {bell_.get(), POLLIN, 0}}};
    ::ppoll(both.data(), both.size(), &relative, nullptr);
    if (eventfd_t rings = 0; both[1].revents != 0) {
      ::eventfd_read(bell_.get(), &rings);
    }
  }

  /// Calls `visit(label)`, which must read all there is or forget the descriptor.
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
  file_descriptor bell_;
};

}  // namespace hvcore::detail
