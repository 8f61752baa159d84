#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/backends/network/door.hpp>
#include <hvcore/platform/poller.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail::network {

enum class topic : char {
  address = 'a',    ///< Of a socket that the sender listens on.
  gloo_pair = 'p',  ///< Likewise, for Gloo.
  notice = 'n',     ///< See mesh::post.
  goodbye = 'b',    ///< Its communicator has ended.
  ballot = 'v',     ///< These three: see `agreement`.
  verdict = 'd',
  left_out = 'x',
};

/// What the ranks of a group know of each other before they connect.
struct roster {
  int rank = 0;
  std::uint64_t token = 0;  ///< Random, and the group's own.
  std::vector<ip_address> doors;
};

/// A connection to each other rank that is idle while all is well. Its end tells of a death at
/// once, a last word on it is never stuck behind a tensor, and it outlives the data's connections,
/// so the survivors can regroup.
class lifelines {
 public:
  /// Each rank calls on those before it. `check_health` throws if waiting has become hopeless.
  lifelines(const roster& group, door& own, const watchdog& watch,
            function_ref<void()> check_health)
      : rank_(group.rank), token_(group.token), peers_(group.doors.size()) {
    address_ = group.doors[static_cast<std::size_t>(rank_)].with_port(0);
    for (int rank = 0; rank < rank_; ++rank) {
      tcp_connection& line = at(rank).line =
          tcp_connection(group.doors[static_cast<std::size_t>(rank)]);
      line.send(hello{.key = token_, .rank = rank_, .size = size()}.record());
    }
    const auto absent = [&] {
      return ranks_where([&](int rank) { return !at(rank).line || at(rank).line.has_unsent(); });
    };
    const auto is_done = [&] {
      connect_some(group, own);
      return absent().empty();
    };
    const auto rest = [&](seconds waited) {
      lean_vector<pollfd> sockets;
      own.list_sockets(sockets);
      wait_readable(sockets, std::min(waited / 8, seconds(0.05)));
      check_health();
    };
    watch.wait_slowly(is_done, rest, absent);
    for (const int rank : others()) {
      poller_.watch(at(rank).line.descriptor(), rank);
      at(rank).is_on_this_host =
          group.doors[static_cast<std::size_t>(rank)].host() == address_.host();
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(peers_.size()); }
  [[nodiscard]] std::uint64_t token() const { return token_; }

  /// Where the others can reach this rank.
  [[nodiscard]] const ip_address& address() const { return address_; }

  /// The other ranks, as far as `holds(rank)`.
  template <class Holds>
  [[nodiscard]] std::vector<int> ranks_where(Holds holds) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < size(); ++rank) {
      if (rank != rank_ && holds(rank)) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  [[nodiscard]] std::vector<int> others() const {
    return ranks_where([](int) { return true; });
  }

  void send(int rank, topic about, std::string_view body) {
    tcp_connection& line = at(rank).line;
    line.send(static_cast<char>(about) + std::string(body));
    is_clogged_ = is_clogged_ || line.has_unsent();
  }

  /// Takes in what has come. The queries below tell only of that.
  void collect() {
    poller_.for_each_readable([&](int rank) { read(rank); });
    if (std::exchange(is_clogged_, false)) {
      for (peer& each : peers_) {
        each.line.flush();
        is_clogged_ = is_clogged_ || each.line.has_unsent();
      }
    }
  }

  /// Until something comes or wake() is called, and then collects.
  void sleep(seconds limit) {
    poller_.sleep(limit);
    collect();
  }

  /// For any thread.
  void wake() const { poller_.ring(); }

  [[nodiscard]] const std::string* peek(int rank, topic about) const {
    const std::deque<record>& inbox = at(rank).inbox;
    const auto found = std::ranges::find(inbox, about, &record::about);
    return found != inbox.end() ? &found->body : nullptr;
  }

  std::optional<std::string> take(int rank, topic about) {
    std::deque<record>& inbox = at(rank).inbox;
    const auto found = std::ranges::find(inbox, about, &record::about);
    if (found == inbox.end()) {
      return std::nullopt;
    }
    std::string body = std::move(found->body);
    inbox.erase(found);
    return body;
  }

  /// The next notice and its sender.
  std::optional<std::pair<int, std::string>> take_notice() {
    if (notices_.empty()) {
      return std::nullopt;
    }
    std::pair<int, std::string> next = std::move(notices_.front());
    notices_.pop_front();
    return next;
  }

  [[nodiscard]] bool has_said_goodbye(int rank) const { return at(rank).has_said_goodbye; }
  [[nodiscard]] bool has_ended(int rank) const { return at(rank).line.has_ended(); }

  /// Whether it is sure not to be going on without this rank. A reset from another host proves
  /// nothing: the rank may have closed the line while the link was cut, and its verdict been lost.
  [[nodiscard]] bool is_known_gone(int rank) const {
    return at(rank).line.was_closed() || (at(rank).line.was_reset() && at(rank).is_on_this_host);
  }

  /// Throws if a line has ended without a goodbye.
  void check_none_lost() const {
    if (lost_ >= 0 && (at(lost_).line.was_closed() || at(lost_).line.was_reset())) {
      raise_peer_error(lost_, {"rank ", lost_, " died"});
    }
    if (lost_ >= 0) {
      raise_peer_error(lost_, {"rank ", lost_, " cannot be reached: ", at(lost_).line.why_ended()});
    }
  }

 private:
  struct record {
    topic about;
    std::string body;
  };

  struct peer {
    tcp_connection line;
    std::deque<record> inbox;
    bool has_said_goodbye = false;
    bool is_on_this_host = false;
  };

  [[nodiscard]] peer& at(int rank) { return peers_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const peer& at(int rank) const { return peers_[static_cast<std::size_t>(rank)]; }

  void connect_some(const roster& group, door& own) {
    if (rank_ + 1 < size()) {
      own.admit(token_, [&](const hello& said, tcp_connection line) {
        if (said.rank > rank_ && said.rank < size() && !at(said.rank).line) {
          at(said.rank).line = std::move(line);
        }
      });
    }
    for (const int rank : others()) {
      read(rank);
      if (has_ended(rank)) {
        raise_peer_error(rank, {"rank ", rank_, " cannot connect to rank ", rank, " at ",
                                group.doors[static_cast<std::size_t>(rank)].describe(), ": ",
                                at(rank).line.why_ended(),
                                ". If it is running, check the firewall and HVCORE_INTERFACE."});
      }
    }
  }

  void read(int rank) {
    peer& from = at(rank);
    while (const std::optional<std::string> next = from.line.receive()) {
      const auto about = static_cast<topic>(next->c_str()[0]);
      std::string body = next->substr(std::min<std::size_t>(1, next->size()));
      if (about == topic::notice) {
        notices_.emplace_back(rank, std::move(body));
      } else if (about == topic::goodbye) {
        from.has_said_goodbye = true;
      } else {
        from.inbox.push_back({about, std::move(body)});
      }
    }
    if (from.line.has_ended()) {
      poller_.forget(from.line.descriptor());
      lost_ = lost_ < 0 && !from.has_said_goodbye ? rank : lost_;
    }
  }

  int rank_;
  std::uint64_t token_;
  ip_address address_;
  std::vector<peer> peers_;
  std::deque<std::pair<int, std::string>> notices_;
  poller poller_;
  bool is_clogged_ = false;
  int lost_ = -1;
};

}  // namespace hvcore::detail::network
