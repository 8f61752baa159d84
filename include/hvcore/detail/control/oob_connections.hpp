// Out-of-band TCP connections between all ranks of a group. They are the failure detector of the
// network backends, and they carry the messages of set-up and recovery.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/address_table.hpp>
#include <hvcore/detail/bootstrap/bootstrap_listener.hpp>
#include <hvcore/detail/os/backoff.hpp>
#include <hvcore/detail/os/local_socket.hpp>
#include <hvcore/detail/os/poller.hpp>
#include <hvcore/detail/os/tcp.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail::control {

/// The first byte of an out-of-band message, which says what the rest is.
enum class oob_tag : char {
  listener_address = 'a',  ///< Where the sender listens for the connections of a new group.
  direct_address = 'c',    ///< Where the sender listens for the receiver's direct connection.
  gathered = 'g',          ///< The sender's part in a collective step of the set-up.
  status = 'n',            ///< A message of kind message_kind::status.
  close = 'b',             ///< The sender's communicator has ended.
  packet_count = 'p',      ///< How many packets the sender has sent in all. A `close` follows.
  vote = 'v',              ///< The sender's vote in a round of network_consensus.
  decision = 'd',          ///< The outcome of such a round, as the sender sees it.
  excluded = 'x',          ///< The survivors go on without the receiver.
  moved = 'm',             ///< The sender goes on in another group, and will close this connection.
  retired = 'r',           ///< The sender will never vote, and goes on in no other group.
};

/// One TCP connection to every other rank, which is idle while all is well.
///
/// Keeping these apart from the data connections has three uses. The end of a connection reveals at
/// once that a rank has died. An abort message is never queued behind a tensor. And the connections
/// outlive those for the data, so the survivors of a failure can still reach each other.
class oob_connections {
 public:
  /// Connects to all lower ranks, and accepts all higher ones on `listener`. Every rank of `group`
  /// must call this. `check_health` runs during the wait, and should throw to abandon it.
  oob_connections(const bootstrap::address_table& group, bootstrap::bootstrap_listener& listener,
                  const watchdog& watch, function_ref<void()> check_health)
      : rank_(group.rank),
        token_(group.token),
        address_(group.address_of(group.rank).with_port(0)),
        root_address_(group.address_of(0)),
        peers_(group.addresses.size()) {
    const bootstrap::tcp_hello hello{.key = token_, .rank = rank_, .size = size()};
    for (int rank = 0; rank < rank_; ++rank) {
      at(rank).connection = tcp_connection(group.address_of(rank));
      at(rank).connection.send(hello.record());
    }
    wait_until_connected(group, listener, watch, check_health);
    for (const int rank : other_ranks()) {
      poller_.watch(at(rank).connection.descriptor(), rank);
      at(rank).is_on_this_host = group.address_of(rank).host() == address_.host();
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(peers_.size()); }

  /// Returns the random number that identifies the group.
  [[nodiscard]] std::uint64_t token() const { return token_; }

  /// Returns the address at which the other ranks can reach this one. Its port is 0.
  [[nodiscard]] const ip_address& address() const { return address_; }

  /// Returns the address at which rank 0 listened while the group connected.
  [[nodiscard]] const ip_address& root_address() const { return root_address_; }

  /// Returns, in order, the other ranks for which `predicate(rank)` is true.
  template <class Predicate>
  [[nodiscard]] std::vector<int> ranks_where(Predicate predicate) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < size(); ++rank) {
      if (rank != rank_ && predicate(rank)) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  [[nodiscard]] std::vector<int> other_ranks() const {
    return ranks_where([](int) { return true; });
  }

  /// Sends a message without blocking. progress() sends whatever the socket does not take at once.
  void send(int rank, oob_tag tag, std::string_view body) {
    tcp_connection& connection = at(rank).connection;
    connection.send(static_cast<char>(tag) + std::string(body));
    has_unsent_ = has_unsent_ || connection.has_unsent();
  }

  /// Reads what has arrived, and sends what is left to send. The queries below report only what
  /// this function has read.
  void progress() {
    poller_.for_each_readable([&](int rank) { read(rank); });
    if (std::exchange(has_unsent_, false)) {
      for (peer& each : peers_) {
        each.connection.flush();
        has_unsent_ = has_unsent_ || each.connection.has_unsent();
      }
    }
  }

  /// Sleeps until something arrives, wake() is called or `limit` has passed, and calls progress().
  /// It also ends at an event of the descriptors that `list_others(std::vector<pollfd>&)` appends.
  template <class List>
  void sleep(seconds limit, const List& list_others) {
    sleeps_on_.clear();
    list_others(sleeps_on_);
    poller_.sleep(limit, sleeps_on_);
    progress();
  }

  void sleep(seconds limit) {
    sleep(limit, [](std::vector<pollfd>& /*others*/) {});
  }

  /// Ends the current sleep(), or else the next. Any thread may call this.
  void wake() const { poller_.wake(); }

  /// Returns the body of the oldest message with `tag` from `rank`, or null.
  [[nodiscard]] const std::string* peek(int rank, oob_tag tag) const {
    const std::deque<message>& inbox = at(rank).inbox;
    const auto found = std::ranges::find(inbox, tag, &message::tag);
    return found != inbox.end() ? &found->body : nullptr;
  }

  /// Removes the message that peek() finds, and returns its body.
  std::optional<std::string> take(int rank, oob_tag tag) {
    std::deque<message>& inbox = at(rank).inbox;
    const auto found = std::ranges::find(inbox, tag, &message::tag);
    if (found == inbox.end()) {
      return std::nullopt;
    }
    std::string body = std::move(found->body);
    inbox.erase(found);
    return body;
  }

  /// Removes the oldest status message from any rank, and returns its sender and its body.
  std::optional<std::pair<int, std::string>> take_status() {
    if (status_messages_.empty()) {
      return std::nullopt;
    }
    std::pair<int, std::string> next = std::move(status_messages_.front());
    status_messages_.pop_front();
    return next;
  }

  [[nodiscard]] bool has_sent_close(int rank) const { return at(rank).has_sent_close; }

  /// Returns whether `rank` has the same IP address as this one.
  [[nodiscard]] bool is_on_this_host(int rank) const { return at(rank).is_on_this_host; }

  /// Returns whether the connection to `rank` has ended for whatever reason, or that rank has
  /// retired.
  [[nodiscard]] bool has_ended(int rank) const {
    return at(rank).connection.has_ended() || at(rank).has_retired;
  }

  /// Tells the other ranks to count this one as dead. It waits briefly until their hosts have the
  /// message, because closing a connection with unread input discards its output.
  void retire() {
    for (const int rank : other_ranks()) {
      send(rank, oob_tag::retired, {});
    }
    const auto is_pending = [&](int rank) {
      const tcp_connection& connection = at(rank).connection;
      return !has_ended(rank) && (connection.has_unsent() || connection.has_unacknowledged());
    };
    const clock::time_point start = clock::now();
    while (!ranks_where(is_pending).empty() && clock::now() - start < shutdown_grace) {
      sleep(seconds(0.005));
    }
  }

  /// Tells the other ranks that the end of this rank's connections will not mean its death. A rank
  /// must call this before it takes any step in another group.
  void announce_move() {
    for (const int rank : other_ranks()) {
      send(rank, oob_tag::moved, {});
    }
  }

  /// Returns whether it is certain that `rank` has died or retired, and has not helped other ranks
  /// to go on without this one. A reset from another host does not prove that: the rank may have
  /// closed the connection while the network was cut, so that its last messages never arrived.
  [[nodiscard]] bool is_known_gone(int rank) const {
    const peer& other = at(rank);
    return peek(rank, oob_tag::moved) == nullptr && peek(rank, oob_tag::excluded) == nullptr &&
           (other.has_retired || other.connection.was_closed() ||
            (other.connection.was_reset() && other.is_on_this_host));
  }

  /// Returns whether a connection has ended without a close message.
  [[nodiscard]] bool has_lost_any() const { return first_lost_ >= 0; }

  /// Throws peer_error if has_lost_any() is true.
  void check_none_lost() const {
    if (!has_lost_any()) {
      return;
    }
    const tcp_connection& connection = at(first_lost_).connection;
    if (connection.was_closed() || connection.was_reset()) {
      raise_peer_error(first_lost_, {"rank ", first_lost_, " died"});
    }
    raise_peer_error(first_lost_,
                     {"rank ", first_lost_, " cannot be reached: ", connection.why_ended()});
  }

 private:
  struct message {
    oob_tag tag;
    std::string body;
  };

  struct peer {
    tcp_connection connection;
    std::deque<message> inbox;
    bool has_sent_close = false;
    bool has_retired = false;
    bool is_on_this_host = false;
  };

  [[nodiscard]] peer& at(int rank) { return peers_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const peer& at(int rank) const { return peers_[static_cast<std::size_t>(rank)]; }

  void wait_until_connected(const bootstrap::address_table& group,
                            bootstrap::bootstrap_listener& listener, const watchdog& watch,
                            function_ref<void()> check_health) {
    const auto absent = [&] {
      return ranks_where(
          [&](int rank) { return !at(rank).connection || at(rank).connection.has_unsent(); });
    };
    const auto is_done = [&] {
      accept_higher_ranks(listener);
      check_connections(group);
      return absent().empty();
    };
    const auto rest = [&](seconds waited) {
      constexpr backoff_policy pace{
          .fraction = 1.0 / 8, .shortest = seconds(0), .longest = seconds(0.05)};
      std::vector<pollfd> sockets;
      listener.list_sockets(sockets);
      wait_readable(sockets, pace.pause_after(waited));
      check_health();
    };
    watch.wait_slowly(is_done, rest, absent);
  }

  void accept_higher_ranks(bootstrap::bootstrap_listener& listener) {
    if (rank_ + 1 == size()) {
      return;
    }
    listener.accept(token_, [&](const bootstrap::tcp_hello& hello, tcp_connection& connection) {
      if (hello.rank > rank_ && hello.rank < size() && !at(hello.rank).connection) {
        at(hello.rank).connection = std::move(connection);
      }
    });
  }

  /// Lets the connections progress while they are being made, and throws if one has failed.
  void check_connections(const bootstrap::address_table& group) {
    for (const int rank : other_ranks()) {
      read(rank);
      if (has_ended(rank)) {
        raise_peer_error(rank,
                         {"rank ", rank_, " cannot connect to rank ", rank, " at ",
                          group.address_of(rank).describe(), ": ", at(rank).connection.why_ended(),
                          ". If it is running, check the firewall and HVCORE_INTERFACE."});
      }
    }
  }

  void read(int rank) {
    peer& sender = at(rank);
    while (const std::optional<std::string> record = sender.connection.receive()) {
      const auto tag = static_cast<oob_tag>(record->c_str()[0]);
      std::string body = record->substr(std::min<std::size_t>(1, record->size()));
      if (tag == oob_tag::status) {
        status_messages_.emplace_back(rank, std::move(body));
      } else if (tag == oob_tag::close) {
        sender.has_sent_close = true;
      } else if (tag == oob_tag::retired) {
        sender.has_retired = true;
      } else {
        sender.inbox.push_back({tag, std::move(body)});
      }
    }
    if (sender.connection.has_ended()) {
      poller_.unwatch(sender.connection.descriptor());
      if (first_lost_ < 0 && !sender.has_sent_close) {
        first_lost_ = rank;
      }
    }
  }

  int rank_;
  std::uint64_t token_;
  ip_address address_;
  ip_address root_address_;
  std::vector<peer> peers_;  // Indexed by rank.
  std::deque<std::pair<int, std::string>> status_messages_;
  poller poller_;
  std::vector<pollfd> sleeps_on_;  // Kept for its capacity.
  bool has_unsent_ = false;
  int first_lost_ = -1;
};

}  // namespace hvcore::detail::control
