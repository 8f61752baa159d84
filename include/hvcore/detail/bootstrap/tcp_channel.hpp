// The rendezvous channel between hosts.
#pragma once

#include <poll.h>

#include <cstddef>
#include <utility>

#include <hvcore/detail/bootstrap/star_rendezvous.hpp>
#include <hvcore/detail/os/tcp.hpp>

namespace hvcore::detail::bootstrap {

// The steps of the TCP rendezvous between `hello` and `go`. tcp_rendezvous.hpp explains them.
inline constexpr message_tag welcome_step{'w'};
inline constexpr message_tag address_step{'d'};
inline constexpr message_tag table_step{'r'};
inline constexpr message_tag connected_step{'c'};

/// A rendezvous_channel over a TCP connection.
class tcp_channel : public tcp_connection {
 public:
  static constexpr std::size_t longest_error_text = 4096;

  tcp_channel() = default;
  explicit tcp_channel(tcp_connection connection) : tcp_connection(std::move(connection)) {}

  [[nodiscard]] pollfd poll_request() const {
    const short events = has_unsent() ? POLLIN | POLLOUT : POLLIN;
    return {descriptor(), events, 0};
  }
};

}  // namespace hvcore::detail::bootstrap
