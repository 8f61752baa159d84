#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include <hvcore/error.hpp>

namespace hvcore::detail {

[[gnu::noinline]] inline text system_message(int code) {
  return std::string_view(std::generic_category().message(code));
}

/// Throws backend_error for the system call that has just failed.
[[noreturn, gnu::cold]] inline void raise_errno(std::string_view attempt) {
  const int code = errno;
  raise<backend_error>({"cannot ", attempt, ": ", system_message(code)});
}

/// Repeats a system call that a signal interrupted.
template <class Call>
auto retry_interrupted(Call call) {
  auto result = call();
  while (result == -1 && errno == EINTR) {
    result = call();
  }
  return result;
}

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

}  // namespace hvcore::detail
