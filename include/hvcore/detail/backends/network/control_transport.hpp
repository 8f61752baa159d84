// Carries the control plane's messages for the network backends.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/backends/network/data_plane.hpp>
#include <hvcore/detail/backends/network/direct_connections.hpp>
#include <hvcore/detail/control/message_transport.hpp>

namespace hvcore::detail::network {

/// A control::message_transport that sends exchange messages over the direct connections, and
/// status and close messages over the out-of-band connections.
class control_transport {
  using control_message = control::control_message;
  using message_kind = control::message_kind;

 public:
  control_transport(control::oob_connections& oob, direct_connections& streams)
      : oob_(oob), streams_(streams) {}

  /// Names the ranks that exchange messages go to and come from. They must be connected.
  void set_partners(std::vector<int> ranks) { partners_ = std::move(ranks); }

  [[nodiscard]] int rank() const { return oob_.rank(); }
  [[nodiscard]] int size() const { return oob_.size(); }

  void send(int rank, message_kind kind, const_bytes body) {
    switch (kind) {
      case message_kind::exchange:
        return streams_.to(rank).send_message(body);
      case message_kind::status:
        return oob_.send(rank, control::oob_tag::status, text_in(body));
      case message_kind::close:
        return oob_.send(rank, control::oob_tag::close, text_in(body));
    }
  }

  bool sends_are_complete() {
    flush();
    return std::ranges::none_of(partners_,
                                [&](int rank) { return streams_.to(rank).has_unsent(); });
  }

  std::optional<control_message> receive(int rank) {
    flush();
    // The merge of all ranks' messages is no longer than their sum.
    const std::size_t most = static_cast<std::size_t>(size() + 1) * max_message_size;
    if (const std::optional<const_bytes> body = streams_.to(rank).receive_message(most)) {
      return control_message{message_kind::exchange, rank, *body};
    }
    return std::nullopt;
  }

  std::optional<control_message> receive_status() {
    oob_.progress();
    std::optional<std::pair<int, std::string>> next = oob_.take_status();
    if (!next) {
      return std::nullopt;
    }
    status_body_ = std::move(next->second);
    return control_message{message_kind::status, next->first, bytes_in(status_body_)};
  }

  bool has_incoming() {
    return std::ranges::any_of(partners_, [&](int rank) { return streams_.to(rank).has_input(); });
  }

  /// Appends the sockets on which the current exchange can make progress. `awaited` is the partner
  /// whose message it needs next, or -1.
  void list_for_exchange(int awaited, std::vector<pollfd>& sockets) {
    for (const int rank : partners_) {
      const tcp_stream& stream = streams_.to(rank);
      if (rank == awaited && stream.read_error() == 0) {
        sockets.push_back(stream.readable());
      }
      if (stream.has_unsent() && stream.write_error() == 0) {
        sockets.push_back({stream.descriptor(), POLLOUT, 0});
      }
    }
  }

  /// Appends the sockets on which a partner may start the next exchange. Those for which
  /// has_incoming() has already returned true are left out, so that they end only one sleep.
  void list_for_request(std::vector<pollfd>& sockets) {
    for (const int rank : partners_) {
      const tcp_stream& stream = streams_.to(rank);
      if (!stream.has_buffered_input() && stream.read_error() == 0) {
        sockets.push_back(stream.readable());
      }
    }
  }

  /// Returns an error that keeps the current exchange from finishing. `awaited` is as above.
  std::optional<connection_error> first_error(int awaited) {
    for (const int rank : partners_) {
      const tcp_stream& stream = streams_.to(rank);
      if (rank == awaited && stream.read_error() != 0) {
        return connection_error{rank, system_message(stream.read_error())};
      }
      if (stream.has_unsent() && stream.write_error() != 0) {
        return connection_error{rank, system_message(stream.write_error())};
      }
    }
    return std::nullopt;
  }

 private:
  void flush() {
    for (const int rank : partners_) {
      streams_.to(rank).flush();
    }
  }

  control::oob_connections& oob_;
  direct_connections& streams_;
  std::vector<int> partners_;
  std::string status_body_;
};

}  // namespace hvcore::detail::network
