// The rendezvous channel between processes of one host.
#pragma once

#include <poll.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/detail/os/local_socket.hpp>

namespace hvcore::detail::bootstrap {

/// A rendezvous_channel over a Unix socket. A record can also carry a file descriptor.
class unix_channel {
 public:
  static constexpr std::size_t longest_error_text = local_socket::max_packet / 2;

  unix_channel() = default;
  explicit unix_channel(local_socket socket) : socket_(std::move(socket)) {}

  explicit operator bool() const { return static_cast<bool>(socket_); }
  [[nodiscard]] bool has_ended() const { return has_ended_; }
  [[nodiscard]] pollfd poll_request() const { return socket_.readable(); }

  /// Sends `record`, together with `file` if that is open.
  void send(std::string_view record, const file_descriptor& file = {}) const {
    socket_.send(record, file);
  }

  [[gnu::cold]] std::optional<std::string> receive() {
    local_socket::packet next;
    if (!socket_ || !socket_.receive(next)) {
      return std::nullopt;
    }
    if (next.body.empty()) {
      has_ended_ = true;
      return std::nullopt;
    }
    if (next.file) {
      file_ = std::move(next.file);
    }
    return std::move(next.body);
  }

  /// Returns the last file that was received. It is not open if there was none.
  file_descriptor take_file() { return std::move(file_); }

 private:
  local_socket socket_;
  file_descriptor file_;
  bool has_ended_ = false;
};

}  // namespace hvcore::detail::bootstrap
