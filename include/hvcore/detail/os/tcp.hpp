// Non-blocking TCP sockets for the short records of the bootstrap and the failure detector. Tensors
// never travel as records.
#pragma once

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/detail/os/ip_address.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail {

/// What connections and listeners have in common.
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

  /// Returns whether the other end has yet to acknowledge some of what the kernel has taken.
  [[nodiscard]] bool has_unacknowledged() const {
    int size = 0;
    return ::ioctl(fd_.get(), SIOCOUTQ, &size) == 0 && size != 0;
  }

 protected:
  tcp_socket() = default;
  explicit tcp_socket(file_descriptor fd) : fd_(std::move(fd)) {}

  explicit tcp_socket(int family) { reopen(family); }

  void reopen(int family) {
    fd_ = file_descriptor(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!fd_ && errno != EAFNOSUPPORT) {
      raise_errno("open a socket");
    }
    set(SOL_SOCKET, SO_REUSEADDR, 1);
  }

  file_descriptor release() { return std::move(fd_); }

  void set(int level, int option, int value) const {
    ::setsockopt(fd_.get(), level, option, &value, sizeof(value));
  }

 private:
  file_descriptor fd_;
};

/// Returns whether a call on a non-blocking socket that has failed with `code` can be repeated.
inline bool is_transient(int code) {
  return code == EAGAIN || code == EINTR;
}

/// A connection that carries records, each preceded by its length. No call blocks.
class tcp_connection : public tcp_socket {
 public:
  static constexpr std::size_t max_record = 1 << 20;

  tcp_connection() = default;
  explicit tcp_connection(file_descriptor accepted) : tcp_socket(std::move(accepted)) { tune(); }

  /// Starts to connect. Records that are sent before the connection is established are buffered.
  explicit tcp_connection(const ip_address& to) : tcp_socket(to.family()) {
    tune();
    if (::connect(descriptor(), to.get(), to.size()) != 0 && errno != EINPROGRESS) {
      end_reason_ = errno;
    }
  }

  /// Buffers a record and sends as much as it can. An error is not reported here, but ends the
  /// connection in a later receive().
  void send(std::string_view record) {
    const auto size = static_cast<std::uint32_t>(record.size());
    unsent_.append(text_in(bytes_of(size))).append(record);
    flush();
  }

  [[nodiscard]] bool has_unsent() const { return !unsent_.empty() && end_reason_ == 0; }

  /// Sends as much of the buffered output as the socket accepts.
  void flush() {
    if (has_unsent()) {
      const ssize_t size = ::send(descriptor(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
      unsent_.erase(0, size > 0 ? static_cast<std::size_t>(size) : 0);
      // An error is only noted. Reading continues, because the other end may have sent the reason
      // for which it closed.
      write_error_ = size < 0 && !is_transient(errno) && write_error_ == 0 ? errno : write_error_;
    }
  }

  /// Returns the next record, if all of it has arrived. A record that is longer than `most` ends
  /// the connection.
  std::optional<std::string> receive(std::size_t most = max_record) {
    flush();
    while (true) {
      if (unread_.size() >= sizeof(std::uint32_t)) {
        const std::size_t size = load_unaligned<std::uint32_t>(bytes_in(unread_).data());
        if (size > most) {
          end_reason_ = EPROTO;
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

  /// Returns whether the connection is known to have ended, so that no more input will arrive.
  [[nodiscard]] bool has_ended() const { return end_reason_ != 0; }

  /// Returns whether the other end closed the connection, and all that it sent has arrived.
  [[nodiscard]] bool was_closed() const { return end_reason_ == EPIPE; }

  /// Returns whether the other end reset or refused the connection. It is then gone, but its last
  /// records may have been lost.
  [[nodiscard]] bool was_reset() const {
    return end_reason_ == ECONNRESET || end_reason_ == ECONNREFUSED;
  }

  /// Returns the errno value with which flush() has first failed, or 0.
  [[nodiscard]] int write_error() const { return write_error_; }

  [[nodiscard]] std::string why_ended() const { return system_message(end_reason_); }

 private:
  friend class tcp_stream;

  /// TCP keep-alive serves as the heartbeat: the connection ends a minute after the other host has
  /// been cut off or switched off. If its process is merely slow or stopped, its kernel answers.
  void tune() const {
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, 20);
    set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, 60'000);
  }

  bool read_some() {
    if (end_reason_ != 0 || !*this) {
      return false;
    }
    std::array<char, 4096> bytes;  // NOLINT(*-member-init)
    const ssize_t size = ::recv(descriptor(), bytes.data(), bytes.size(), 0);
    if (size > 0) {
      unread_.append(bytes.data(), static_cast<std::size_t>(size));
    } else if (size == 0 || !is_transient(errno)) {
      const int code = size == 0 ? EPIPE : errno;
      end_reason_ = write_error_ != 0 ? write_error_ : code;
    }
    return size > 0;
  }

  std::string unsent_;
  std::string unread_;
  int write_error_ = 0;
  int end_reason_ = 0;  // The errno value that ended the connection, or EPIPE for a normal close.
};

class tcp_listener : public tcp_socket {
 public:
  tcp_listener() = default;

  /// Listens on `at`, or on a free port if the port of `at` is 0. Throws backend_error.
  explicit tcp_listener(const ip_address& at) : tcp_listener(at, std::array{at.port()}) {}

  /// Listens on `host`, on the first of `ports` that is not in use. Throws backend_error.
  tcp_listener(const ip_address& host, std::span<const int> ports) {
    std::string tried;
    int code = EADDRINUSE;
    for (std::size_t index = 0; index < ports.size() && code == EADDRINUSE; ++index) {
      code = try_to_listen(host.with_port(ports[index]));
      append(tried, {index == 0 ? "" : ", ", ports[index]});
    }
    if (code != 0) {
      raise<backend_error>(
          {"cannot listen on ", host.host(), " port ", tried, ": ", system_message(code)});
    }
  }

  /// Returns the next incoming connection, or one that is not open if there is none.
  [[nodiscard]] tcp_connection accept() const {
    file_descriptor fd(::accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!fd && (errno == EMFILE || errno == ENFILE)) {
      raise_errno("accept a connection (see ulimit -n)");
    }
    return fd ? tcp_connection(std::move(fd)) : tcp_connection();
  }

 private:
  /// Returns 0 or the error code. It takes a new socket, because one cannot be bound twice.
  int try_to_listen(const ip_address& at) {
    reopen(at.family());
    set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
    const bool has_failed =
        ::bind(descriptor(), at.get(), at.size()) != 0 || ::listen(descriptor(), SOMAXCONN) != 0;
    return has_failed ? errno : 0;
  }
};

}  // namespace hvcore::detail
