// Unix sockets, over which the ranks of one host find each other and pass file descriptors.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/os/file.hpp>

namespace hvcore::detail {

/// Returns the process and the user at the other end of a Unix socket. Both are -1 if `socket` is
/// not a Unix socket.
inline ucred peer_credentials(int socket) {
  ucred peer{.pid = -1, .uid = static_cast<uid_t>(-1), .gid = 0};
  socklen_t size = sizeof(peer);
  ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

/// Sleeps until one of `sockets` has something to read or has been closed, or until about `limit`
/// has passed.
inline void wait_readable(std::vector<pollfd>& sockets, std::chrono::duration<double> limit) {
  ::poll(sockets.data(), sockets.size(), static_cast<int>(limit.count() * 1000) + 1);
}

/// A non-blocking Unix socket for short packets. Its name is in the abstract namespace, so it is
/// not a file and disappears with the socket. Such names have no permissions, so any user can
/// listen or connect. Check is_same_user() before trusting the other end.
class local_socket {
 public:
  static constexpr std::size_t max_packet = 4096;

  struct packet {
    std::string body;  ///< It is empty if the other end has closed the connection.
    file_descriptor file;
  };

  local_socket() = default;

  /// Returns a listening socket, or one that is not open if the name is taken.
  [[gnu::cold]] static local_socket listen(std::string_view name) {
    local_socket socket = open();
    const address at(name);
    if (::bind(socket.fd_.get(), at.get(), at.size) != 0) {
      if (errno != EADDRINUSE) {
        raise_errno("bind a socket");
      }
      return {};
    }
    if (::listen(socket.fd_.get(), SOMAXCONN) != 0) {
      raise_errno("listen on a socket");
    }
    return socket;
  }

  /// Returns a connected socket, or one that is not open if nothing listens on the name yet.
  [[gnu::cold]] static local_socket connect(std::string_view name) {
    local_socket socket = open();
    const address at(name);
    if (::connect(socket.fd_.get(), at.get(), at.size) == 0) {
      return socket;
    }
    if (errno != ECONNREFUSED && errno != EAGAIN && errno != EINTR) {
      raise_errno("connect a socket");
    }
    return {};
  }

  /// Returns the next incoming connection, or a socket that is not open if there is none.
  [[nodiscard, gnu::cold]] local_socket accept() const {
    file_descriptor fd(::accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!fd && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
      raise_errno("accept a connection");
    }
    return local_socket(std::move(fd));
  }

  explicit operator bool() const { return static_cast<bool>(fd_); }

  [[nodiscard]] pollfd readable() const { return {fd_.get(), POLLIN, 0}; }

  [[nodiscard]] bool is_same_user() const { return peer_credentials(fd_.get()).uid == ::geteuid(); }

  /// Sends 1 to max_packet bytes, and also `file` if that is open. It is not an error if the other
  /// end has closed, since receive() reports that.
  [[gnu::cold]] void send(std::string_view body, const file_descriptor& file = {}) const {
    // NOLINTNEXTLINE(*-const-cast): sendmsg only reads the buffer.
    message_header out(const_cast<char*>(body.data()), body.size());
    if (file) {
      cmsghdr* rights = CMSG_FIRSTHDR(&out.header);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      rights->cmsg_len = CMSG_LEN(sizeof(int));
      const int fd = file.get();
      std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
    } else {
      out.header.msg_control = nullptr;
      out.header.msg_controllen = 0;
    }
    if (::sendmsg(fd_.get(), &out.header, MSG_NOSIGNAL) < 0 && errno != EPIPE &&
        errno != ECONNRESET) {
      raise_errno("send on a socket");
    }
  }

  /// Returns false if no packet has come yet.
  [[gnu::cold]] bool receive(packet& received) const {
    // The kernel looks for a packet first and for the end afterwards. If the other end sends and
    // closes in between, it reports the end although a packet is waiting. So this reads again.
    return receive_once(received) && (!received.body.empty() || receive_once(received));
  }

 private:
  [[gnu::cold]] bool receive_once(packet& received) const {
    received.body.resize(max_packet);
    message_header in(received.body.data(), max_packet);
    ssize_t size = ::recvmsg(fd_.get(), &in.header, MSG_CMSG_CLOEXEC);
    if (size < 0 && errno == ECONNRESET) {
      // If the other end closed without reading all its input, the kernel reports a reset first.
      // The last packet from that end may still be waiting behind it.
      size = ::recvmsg(fd_.get(), &in.header, MSG_CMSG_CLOEXEC);
    }
    if (size < 0) {
      if (errno != EAGAIN) {
        raise_errno("receive on a socket");
      }
      return false;
    }
    received.body.resize(static_cast<std::size_t>(size));
    const cmsghdr* rights = CMSG_FIRSTHDR(&in.header);
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
      received.file = file_descriptor(fd);
    }
    return true;
  }

  struct address {
    explicit address(std::string_view name) {
      un.sun_family = AF_UNIX;
      const std::size_t length = name.copy(&un.sun_path[1], sizeof(un.sun_path) - 1);
      size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
    }

    [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&un); }

    sockaddr_un un{};
    socklen_t size = 0;
  };

  /// Holds the arguments of sendmsg or recvmsg for one buffer and one descriptor.
  struct message_header {
    message_header(char* data, std::size_t size) : body{data, size} {
      header.msg_iov = &body;
      header.msg_iovlen = 1;
      header.msg_control = control.data();
      header.msg_controllen = control.size();
    }

    message_header(const message_header&) = delete;
    message_header& operator=(const message_header&) = delete;

    iovec body;
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
    msghdr header{};
  };

  explicit local_socket(file_descriptor fd) : fd_(std::move(fd)) {}

  static local_socket open() {
    file_descriptor fd(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!fd) {
      raise_errno("open a socket");
    }
    return local_socket(std::move(fd));
  }

  file_descriptor fd_;
};

}  // namespace hvcore::detail
