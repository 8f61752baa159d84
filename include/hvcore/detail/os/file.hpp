// File descriptors, and the handling of errors from system calls.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include <hvcore/error.hpp>

namespace hvcore::detail {

[[gnu::noinline]] inline std::string system_message(int code) {
  return std::generic_category().message(code);
}

/// Throws backend_error for the system call that has just failed. `attempt` completes the phrase
/// "cannot ...".
[[noreturn, gnu::cold]] inline void raise_errno(std::string_view attempt) {
  const int code = errno;
  raise<backend_error>({"cannot ", attempt, ": ", system_message(code)});
}

/// Makes a system call, and repeats it for as long as a signal interrupts it.
template <class Call>
auto retry_interrupted(Call call) {
  auto result = call();
  while (result == -1 && errno == EINTR) {
    result = call();
  }
  return result;
}

/// Owns a file descriptor and closes it. A negative number means that it owns none.
class file_descriptor {
 public:
  file_descriptor() = default;
  explicit file_descriptor(int fd) : fd_(fd) {}
  file_descriptor(file_descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}

  file_descriptor& operator=(file_descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }

  ~file_descriptor() {
    if (fd_ >= 0) {
      ::close(fd_);
    }
  }

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Returns the size past which a file must not grow, since that would raise SIGXFSZ.
inline std::size_t file_size_limit() {
  rlimit limit{.rlim_cur = RLIM_INFINITY, .rlim_max = RLIM_INFINITY};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  return limit.rlim_cur;
}

/// Returns the first 4 KiB of a file under /proc or /sys, or nothing if it cannot be read.
[[gnu::cold]] inline std::string read_small_file(const std::string& path) {
  const file_descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 4096> text{};
  const ssize_t size = ::read(file.get(), text.data(), text.size());
  return concat({std::string_view(text.data(), size > 0 ? static_cast<std::size_t>(size) : 0)});
}

}  // namespace hvcore::detail
