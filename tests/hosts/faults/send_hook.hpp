// Stops a rank just before one of the messages that it sends during a recovery.
#pragma once

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace faults {

/// While this is positive, each message counts it down. The one that makes it 0 stops the process.
inline std::atomic<int> messages_until_stop = 0;  // NOLINT(*-avoid-non-const-global-variables)

}  // namespace faults

// This replaces the C library's function. hvcore calls it once for each out-of-band message.
// NOLINTNEXTLINE(misc-definitions-in-headers)
extern "C" ssize_t send(int fd, const void* buf, size_t n, int flags) {
  if (faults::messages_until_stop > 0 && faults::messages_until_stop.fetch_sub(1) == 1) {
    std::raise(SIGSTOP);
  }
  return ::syscall(SYS_sendto, fd, buf, n, flags, nullptr, 0);
}
