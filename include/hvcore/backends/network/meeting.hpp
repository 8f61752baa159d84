// How ranks on many hosts that share nothing yet come to be connected.
//
// Each says hello to rank 0. Once all have, rank 0 stops listening and tells each which of its
// addresses to use; each opens a door there; rank 0 hands out the roster; they connect and say so;
// rank 0 says go. Any failure on the way is passed to everyone.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/backends/network/lifelines.hpp>
#include <hvcore/backends/network/signpost.hpp>

namespace hvcore::detail::network {

class meeting {
 public:
  meeting(const network_group& group, const watchdog& watch)
      : group_(group),
        watch_(watch),
        sign_(group),
        peers_(group.rank == 0 ? static_cast<std::size_t>(group.size) : 1) {}

  std::unique_ptr<lifelines> hold() {
    try {
      roster all{.rank = group_.rank, .token = random_token(), .doors{}};
      door own = group_.rank == 0 ? lead(all) : follow(all);
      auto lines = std::make_unique<lifelines>(all, own, watch_, [&] { listen_to_all(); });
      if (group_.rank == 0) {
        await_from_all(step::connected);
        send_all(step::go);
      } else {
        send_all(step::connected);
        await_from_all(step::go);
      }
      return lines;
    } catch (...) {
      send_all(step::failed, failure_record(failure::current(), 4096));
      throw;
    }
  }

 private:
  enum class step : char {
    none = 0,
    hello = 'h',
    missing = 'm',
    welcome = 'w',
    door = 'd',
    roster = 'r',
    connected = 'c',
    go = 'g',
    failed = 'F',
  };

  struct peer {
    tcp_connection line;
    step latest = step::none;
    std::string body;
  };

  door lead(roster& all) {
    if (group_.size == 1) {
      all.doors.emplace_back();
      return {};
    }
    admit_all();
    // Ranks on this host may have come by loopback, which is no use to the others.
    ip_address outward = peers_.back().line.own_address();
    for (const peer& each : std::span(peers_).subspan(1)) {
      outward = outward.is_loopback() ? each.line.own_address() : outward;
    }
    send_all(step::welcome, text_in(bytes_of(outward)));
    door own = open_door(outward);
    await_from_all(step::door);
    peers_.front().body = text_in(bytes_of(own.address()));
    text record;
    write_value(record, all.token);
    for (const peer& each : peers_) {
      write_value(record, record_reader(each.body).read_value<ip_address>());
    }
    send_all(step::roster, record);
    read_roster(record, all);
    return own;
  }

  door follow(roster& all) {
    awaited_ = step::welcome;
    wait_until([&] { return reach_rank_zero(); });
    const peer& leader = peers_.front();
    const ip_address used = leader.line.own_address();
    door own =
        open_door(used.is_loopback() ? record_reader(leader.body).read_value<ip_address>() : used);
    send_all(step::door, text_in(bytes_of(own.address())));
    await_from_all(step::roster);
    read_roster(leader.body, all);
    return own;
  }

  [[nodiscard]] door open_door(const ip_address& by_default) const {
    return door(group_.interface.empty() ? by_default.with_port(0)
                                         : address_of_interface(group_.interface));
  }

  void read_roster(std::string_view record, roster& all) const {
    record_reader reader(record);
    all.token = reader.read_value<std::uint64_t>();
    for (int rank = 0; rank < group_.size; ++rank) {
      all.doors.push_back(reader.read_value<ip_address>());
    }
  }

  // ---- Rank 0 ----

  void admit_all() {
    const std::uint64_t key = sign_.put_up(entrance_);
    awaited_ = step::hello;
    wait_until([&] {
      entrance_.admit(key, [&](const hello& said, tcp_connection line) { seat(said, line); });
      return listen_to_all();
    });
    if (entrance_.turned_away() != 0) {
      watch_.log(log_level::warning, concat({"turned away ", entrance_.turned_away(),
                                             " connections that were not from ranks of this job"}));
    }
    // Both go before anyone can go on, so that the job's next communicator never finds them.
    sign_.take_down();
    entrance_ = {};
  }

  void seat(const hello& said, tcp_connection& line) {
    text objection;
    if (said.version != protocol_version) {
      objection =
          concat({"rank ", said.rank, " speaks hvcore protocol ", said.version, " but rank 0 ",
                  protocol_version, "; build all ranks with the same hvcore"});
    } else if (said.size != group_.size || said.rank < 1 || said.rank >= group_.size) {
      objection = concat({"rank ", said.rank, " expects a group of ", said.size,
                          " but rank 0 one of ", group_.size, same_job_hint});
    } else if (peers_[static_cast<std::size_t>(said.rank)].line) {
      objection = concat({"two processes claim to be rank ", said.rank, same_job_hint});
    }
    if (!objection.empty()) {
      const failure cause = make_failure(failure::category::mismatch, -1, {objection});
      send(line, step::failed, failure_record(cause, 4096));
      cause.raise();
    }
    peers_[static_cast<std::size_t>(said.rank)] = {std::move(line), step::hello, {}};
    told_ = 0;
  }

  /// Tells those who wait with rank 0 whom they wait for, so that their reports can say.
  void tell_who_is_missing() {
    const std::vector<int> ranks = absent();
    if (std::exchange(told_, ranks.size()) != ranks.size()) {
      send_all(step::missing, text_in(bytes_of(ranks.data(), ranks.size())));
    }
  }

  // ---- The other ranks ----

  /// Tries each place in turn, until rank 0 has answered. From then on its silence is a loss.
  bool reach_rank_zero() {
    peer& leader = peers_.front();
    if (leader.latest != step::none) {
      return listen_to_all();
    }
    if (const std::optional<std::string> answer = leader.line.receive()) {
      if (*answer == door::wrong_key && !sign_.may_be_stale()) {
        raise<mismatch_error>({"the rank 0 at ", sign_.describe(), " belongs to another job"});
      }
      const auto kind = static_cast<step>(answer->c_str()[0]);
      if (kind == step::missing || kind == step::welcome || kind == step::failed) {
        hear(0, *answer);
        return listen_to_all();
      }
      leader.line = {};
    }
    const bool is_hopeless = !leader.line || leader.line.has_ended();
    if (is_hopeless || clock::now() > look_again_at_) {
      try_next_place(is_hopeless || leader.line.has_unsent());
    }
    return false;
  }

  void try_next_place(bool gives_up) {
    look_again_at_ = clock::now() + std::chrono::seconds(gives_up ? 2 : 1);
    const std::vector<directions> places = sign_.read();
    tcp_connection& line = peers_.front().line;
    if (places.empty()) {
      line = gives_up ? tcp_connection() : std::move(line);
    } else if (gives_up || places.front().key != key_) {
      const directions& next = places[tries_++ % places.size()];
      key_ = next.key;
      line = tcp_connection(next.address);
      line.send(hello{.key = key_, .rank = group_.rank, .size = group_.size}.record());
    }
  }

  // ---- All ranks ----

  static void send(tcp_connection& line, step kind, std::string_view body) {
    line.send(static_cast<char>(kind) + std::string(body));
  }

  void send_all(step kind, std::string_view body = {}) {
    for (peer& each : peers_) {
      if (each.line) {
        send(each.line, kind, body);
      }
    }
  }

  void hear(int rank, std::string_view record) {
    peer& from = peers_[static_cast<std::size_t>(rank)];
    from.latest = record.empty() ? step::none : static_cast<step>(record.front());
    from.body = record.substr(std::min<std::size_t>(1, record.size()));
    if (from.latest == step::failed) {
      record_reader cause(from.body);
      read_failure(cause).raise();
    }
  }

  /// Returns whether all have taken the awaited step.
  bool listen_to_all() {
    bool all = true;
    for (std::size_t rank = group_.rank == 0 ? 1 : 0; rank < peers_.size(); ++rank) {
      peer& each = peers_[rank];
      while (const std::optional<std::string> record = each.line.receive()) {
        hear(static_cast<int>(rank), *record);
      }
      if (each.line.has_ended() && each.latest != step::go) {
        raise_peer_error(static_cast<int>(rank),
                         {"rank ", rank, " ended while the ranks were connecting"});
      }
      all = all && each.latest == awaited_;
    }
    return all;
  }

  [[nodiscard]] std::vector<int> absent() const {
    std::vector<int> ranks;
    if (group_.rank != 0 && peers_.front().latest == step::missing) {
      for (record_reader told(peers_.front().body); !told.empty();) {
        ranks.push_back(told.read_value<int>());
      }
      return ranks;
    }
    for (std::size_t rank = group_.rank == 0 ? 1 : 0; rank < peers_.size(); ++rank) {
      if (peers_[rank].latest != awaited_) {
        ranks.push_back(static_cast<int>(rank));
      }
    }
    return ranks;
  }

  void await_from_all(step kind) {
    awaited_ = kind;
    told_ = 0;
    wait_until([&] { return listen_to_all(); });
  }

  void wait_until(function_ref<bool()> done) {
    try {
      watch_.wait_slowly(done, [&](seconds waited) { rest(waited); }, [&] { return absent(); });
    } catch (const timeout_error& late) {
      if (group_.rank == 0 || peers_.front().latest != step::none) {
        throw;
      }
      raise<timeout_error>(
          {late.what(), " Rank ", group_.rank, " looked for it at ", sign_.describe(), "."});
    }
  }

  void rest(seconds waited) {
    lean_vector<pollfd> sockets;
    entrance_.list_sockets(sockets);
    for (const peer& each : peers_) {
      if (each.line && !each.line.has_ended()) {
        const short events = each.line.has_unsent() ? POLLIN | POLLOUT : POLLIN;
        sockets.push_back({each.line.descriptor(), events, 0});
      }
    }
    const seconds pause = std::min(waited / 4, watch_.longest_sleep());
    if (group_.rank != 0 && peers_.front().latest == step::none) {
      // A refusal comes at once, and must not be answered by the next try at once.
      std::this_thread::sleep_for(pause);
    }
    wait_readable(sockets, pause);
    if (group_.rank == 0 && waited >= watch_.longest_sleep()) {
      tell_who_is_missing();
    }
  }

  static constexpr const char* same_job_hint = "; do two jobs share a job name (HVCORE_JOB)?";

  const network_group& group_;
  const watchdog& watch_;
  signpost sign_;
  std::vector<peer> peers_;  // By rank. Other ranks have only rank 0.
  step awaited_ = step::none;

  door entrance_;
  std::size_t told_ = 0;

  std::size_t tries_ = 0;
  std::uint64_t key_ = 0;
  clock::time_point look_again_at_{};
};

}  // namespace hvcore::detail::network
