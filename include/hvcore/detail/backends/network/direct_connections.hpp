// TCP connections that the waiting thread reads and writes itself. They carry the exchange
// messages, and transfers that would take less time than a hand-over to another thread.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/detail/control/oob_connections.hpp>
#include <hvcore/detail/os/tcp_stream.hpp>
#include <hvcore/detail/support/record.hpp>

namespace hvcore::detail::network {

/// A tcp_stream to each of some other ranks.
///
/// The out-of-band connections cannot do this job. If a rank dies with input unread, its kernel
/// resets the connection, and a reset does not prove the death as an orderly close does.
class direct_connections {
 public:
  /// In a group up to this size, all ranks are connected. In a larger one, only the partners of the
  /// exchange are.
  static constexpr int largest_full_mesh = 16;

  explicit direct_connections(control::oob_connections& oob)
      : oob_(oob), streams_(static_cast<std::size_t>(oob.size())) {}

  /// Connects to those of `ranks` that are not connected yet. Each of them must make a call that
  /// lists this rank. `check_health` runs during the wait, and should throw to abandon it.
  [[gnu::cold]] void connect(std::vector<int> ranks, const watchdog& watch,
                             function_ref<void()> check_health) {
    std::ranges::sort(ranks);
    const auto absent = [&] {
      std::erase_if(ranks, [&](int rank) { return has(rank); });
      return ranks;
    };
    if (absent().empty()) {
      return;
    }
    bootstrap::bootstrap_listener listener(oob_.address());
    for (const int rank : ranks) {
      if (rank > oob_.rank()) {
        oob_.send(rank, control::oob_tag::direct_address, text_in(bytes_of(listener.address())));
      }
    }
    std::map<int, tcp_connection> unconfirmed;
    const auto is_done = [&] {
      accept_higher(ranks, listener);
      connect_to_lower(ranks, unconfirmed, check_health);
      return absent().empty();
    };
    const auto rest = [&](seconds /*waited*/) {
      check_health();
      // A connection that becomes writable does not end the sleep, so the sleep is short.
      oob_.sleep(seconds(1e-3), [&](std::vector<pollfd>& sockets) {
        listener.list_sockets(sockets);
        for (const auto& [rank, connection] : unconfirmed) {
          sockets.push_back(connection.readable());
        }
      });
    };
    watch.wait_slowly(is_done, rest, absent);
  }

  /// Closes all connections. What has been sent still arrives, unless input was left unread.
  void close() {
    for (tcp_stream& each : streams_) {
      if (each) {
        each.shut_down();
        each = {};
      }
    }
  }

  [[nodiscard]] bool has(int rank) { return static_cast<bool>(to(rank)); }
  [[nodiscard]] tcp_stream& to(int rank) { return streams_[static_cast<std::size_t>(rank)]; }

 private:
  /// Confirms each accepted connection by an empty record. A new socket always has room for it.
  void accept_higher(std::span<const int> ranks, bootstrap::bootstrap_listener& listener) {
    listener.accept(oob_.token(), [&](const bootstrap::tcp_hello& hello, tcp_connection& accepted) {
      if (hello.rank > oob_.rank() && std::ranges::binary_search(ranks, hello.rank)) {
        accepted.send({});
        to(hello.rank) = tcp_stream(std::move(accepted));
      }
    });
  }

  void connect_to_lower(std::span<const int> ranks, std::map<int, tcp_connection>& unconfirmed,
                        function_ref<void()> check_health) {
    const bootstrap::tcp_hello hello{.key = oob_.token(), .rank = oob_.rank(), .size = oob_.size()};
    for (const int rank : ranks) {
      if (const auto address = oob_.take(rank, control::oob_tag::direct_address)) {
        unconfirmed[rank] = tcp_connection(record_reader(*address).read_value<ip_address>());
        unconfirmed[rank].send(hello.record());
      }
    }
    for (auto& [rank, connection] : unconfirmed) {
      if (connection.receive(0)) {
        to(rank) = tcp_stream(std::move(connection));
      } else if (connection.has_ended()) {
        check_health();  // If a rank has died, that explains more than the socket's error does.
        raise_peer_error(rank, {"rank ", oob_.rank(), " cannot connect to rank ", rank, ": ",
                                connection.why_ended()});
      }
    }
    std::erase_if(unconfirmed, [&](const auto& entry) { return has(entry.first); });
  }

  control::oob_connections& oob_;
  std::vector<tcp_stream> streams_;  // Indexed by rank.
};

}  // namespace hvcore::detail::network
