// Non-blocking TCP for short records. Tensors never travel this way.
#pragma once

#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/platform/ip_address.hpp>
#include <hvcore/support/bytes.hpp>

namespace hvcore::detail {

class tcp_socket {
 public:
  explicit operator bool() const { return static_cast<bool>(fd_); }
  [[nodiscard]] int descriptor() const { return fd_.get(); }
  [[nodiscard]] pollfd readable() const { return {fd_.get(), POLLIN, 0}; }

  [[nodiscard]] ip_address own_address() const {
    sockaddr_storage found{};
    socklen_t size = sizeof(found);
    if (::getsockname(fd_.get(), reinterpret_cast<sockaddr*>(&found), &size) != 0) {
      raise_errno("read a socket's address");
    }
    return ip_address(reinterpret_cast<const sockaddr*>(&found));
  }

 protected:
  tcp_socket() = default;
  explicit tcp_socket(file_descriptor fd) : fd_(std::move(fd)) {}

  explicit tcp_socket(int family)
      : fd_(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
    if (!fd_ && errno != EAFNOSUPPORT) {
      raise_errno("open a socket");
    }
    set(SOL_SOCKET, SO_REUSEADDR, 1);
  }

  void set(int level, int option, int value) const {
    ::setsockopt(fd_.get(), level, option, &value, sizeof(value));
  }

 private:
  file_descriptor fd_;
};

/// Carries records, each behind its length.
class tcp_connection : public tcp_socket {
 public:
  static constexpr std::size_t max_record = 1 << 20;

  tcp_connection() = default;
  explicit tcp_connection(file_descriptor accepted) : tcp_socket(std::move(accepted)) { tune(); }

  /// Starts to connect. What is sent meanwhile is kept.
  explicit tcp_connection(const ip_address& to) : tcp_socket(to.family()) {
    tune();
    if (::connect(descriptor(), to.get(), to.size()) != 0 && errno != EINPROGRESS) {
      ending_ = errno;
    }
  }

  /// A failure shows as the connection's end.
  void send(std::string_view record) {
    const auto size = static_cast<std::uint32_t>(record.size());
    unsent_.append(text_in(bytes_of(size))).append(record);
    flush();
  }

  [[nodiscard]] bool has_unsent() const { return !unsent_.empty() && ending_ == 0; }

  void flush() {
    if (has_unsent()) {
      const ssize_t size = ::send(descriptor(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
      unsent_.erase(0, size > 0 ? static_cast<std::size_t>(size) : 0);
      // Reading goes on, since the other end may have said why it went.
      write_error_ = size < 0 && !is_transient(errno) && write_error_ == 0 ? errno : write_error_;
    }
  }

  /// The next record, if all of it has come. One that is longer than `most` ends the connection.
  std::optional<std::string> receive(std::size_t most = max_record) {
    flush();
    while (true) {
      if (unread_.size() >= sizeof(std::uint32_t)) {
        const std::size_t size = load_unaligned<std::uint32_t>(bytes_in(unread_).data());
        if (size > most) {
          ending_ = EPROTO;
          return std::nullopt;
        }
        if (unread_.size() >= sizeof(std::uint32_t) + size) {
          std::string record = unread_.substr(sizeof(std::uint32_t), size);
          unread_.erase(0, sizeof(std::uint32_t) + size);
          return record;
        }
      }
      if (!read_some()) {
        return std::nullopt;
      }
    }
  }

  /// Whether receive() has found that no more will come.
  [[nodiscard]] bool has_ended() const { return ending_ != 0; }

  /// Whether the other end closed it, and all that it had sent has come.
  [[nodiscard]] bool was_closed() const { return ending_ == EPIPE; }

  /// Whether the other end is gone, though its last records may have been lost on the way.
  [[nodiscard]] bool was_reset() const { return ending_ == ECONNRESET || ending_ == ECONNREFUSED; }

  [[nodiscard]] text why_ended() const { return system_message(ending_); }

 private:
  static bool is_transient(int code) { return code == EAGAIN || code == EINTR; }

  /// A host that is cut off or switched off ends the connection after a minute. The kernel of a
  /// process that is merely slow or stopped still answers.
  void tune() const {
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, 20);
    set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, 60'000);
  }

  bool read_some() {
    if (ending_ != 0 || !*this) {
      return false;
    }
    std::array<char, 4096> bytes;  // NOLINT(*-member-init)
    const ssize_t size = ::recv(descriptor(), bytes.data(), bytes.size(), 0);
    if (size > 0) {
      unread_.append(bytes.data(), static_cast<std::size_t>(size));
    } else if (size == 0 || !is_transient(errno)) {
      const int code = size == 0 ? EPIPE : errno;
      ending_ = write_error_ != 0 ? write_error_ : code;
    }
    return size > 0;
  }

  std::string unsent_;
  std::string unread_;
  int write_error_ = 0;
  int ending_ = 0;  // An errno value.
};

class tcp_listener : public tcp_socket {
 public:
  tcp_listener() = default;

  /// On a free port if that of `at` is 0.
  explicit tcp_listener(const ip_address& at) : tcp_socket(at.family()) {
    if (::bind(descriptor(), at.get(), at.size()) != 0 || ::listen(descriptor(), SOMAXCONN) != 0) {
      const int code = errno;
      raise<backend_error>({"cannot listen on ", at.describe(), ": ", system_message(code)});
    }
  }

  /// Not open if nobody is waiting.
  [[nodiscard]] tcp_connection accept() const {
    file_descriptor fd(::accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!fd && (errno == EMFILE || errno == ENFILE)) {
      raise_errno("accept a connection (see ulimit -n)");
    }
    return fd ? tcp_connection(std::move(fd)) : tcp_connection();
  }
};

}  // namespace hvcore::detail
