// The handshake by which ranks that share nothing yet form a group. It is the part that the
// rendezvous on one host (shm_rendezvous.hpp) and between hosts (tcp_rendezvous.hpp) have in
// common.
//
// The ranks form a star: each has one channel to rank 0. A rendezvous is a sequence of steps, in
// which either rank 0 sends a message to all others, or all others send one to rank 0. The first
// step is always `hello` and the last is `go`. A rank that fails sends its error, and rank 0 passes
// it on, so that all ranks throw the same one.
#pragma once

#include <poll.h>

#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/os/backoff.hpp>
#include <hvcore/detail/os/local_socket.hpp>
#include <hvcore/detail/support/bytes.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/support/record.hpp>
#include <hvcore/version.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail::bootstrap {

/// A connection between rank 0 and one other rank, which carries whole records in order. None of
/// its operations blocks. A default-constructed channel is not connected and receives nothing.
template <class C>
concept rendezvous_channel =
    std::default_initializable<C> && requires(C channel, std::string_view record) {
      // Returns whether there is a connection.
      static_cast<bool>(channel);

      // Does not throw if the other end has gone. That shows in has_ended().
      channel.send(record);

      { channel.receive() } -> std::same_as<std::optional<std::string>>;

      // Returns whether receive() has found that no more records will come.
      { channel.has_ended() } -> std::same_as<bool>;

      // Returns what to pass to poll() in order to sleep until the channel can make progress.
      { channel.poll_request() } -> std::same_as<pollfd>;

      // The text of an error is cut to this many bytes, so that it fits in a record.
      { C::longest_error_text } -> std::convertible_to<std::size_t>;
    };

/// The first byte of a record. Each kind of rendezvous defines further values for its own steps.
enum class message_tag : char {
  none = 0,
  hello = 'h',    ///< A rank identifies itself to rank 0.
  missing = 'm',  ///< Rank 0 lists the ranks that it is still waiting for. This is not a step.
  go = 'g',       ///< Rank 0 confirms that the rendezvous has succeeded on all ranks.
  failed = 'F',   ///< The sender has failed, and its error follows.
};

inline std::string make_record(message_tag tag, std::string_view body = {}) {
  std::string record(1, static_cast<char>(tag));
  record += body;
  return record;
}

/// What a rank says of itself in its hello.
struct rank_identity {
  int version = protocol_version;
  int rank = 0;
  int size = 0;
};

/// One rank's side of the star. Its peers are all other ranks on rank 0, and only rank 0 elsewhere.
/// The caller makes the connections, and hands them over with admit() or channel_to().
template <rendezvous_channel Channel>
class star_rendezvous {
 public:
  [[gnu::cold]] star_rendezvous(int rank, int size, const watchdog& watch)
      : rank_(rank),
        size_(size),
        watch_(watch),
        peers_(rank == 0 ? static_cast<std::size_t>(size) : 1) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  [[nodiscard]] Channel& channel_to(int rank) { return at(rank).channel; }

  /// Returns the body of the last step that `rank` has sent.
  [[nodiscard]] std::string_view body_from(int rank) { return at(rank).body; }

  /// On rank 0, takes over the channel of a rank that has said hello. If that rank does not fit the
  /// group, sends it a mismatch_error and throws the same.
  [[gnu::cold]] void admit(const rank_identity& hello, Channel channel) {
    if (const std::string problem = validate(hello); !problem.empty()) {
      const failure cause = make_failure(failure::category::mismatch, -1, {problem});
      send_failure(channel, cause);
      cause.raise();
    }
    at(hello.rank).channel = std::move(channel);
    at(hello.rank).last_step = message_tag::hello;
  }

  /// Sends a step to every peer that is connected.
  [[gnu::cold]] void send_to_peers(message_tag tag, std::string_view body = {}) {
    const std::string record = make_record(tag, body);
    for (peer& each : peers_) {
      if (each.channel) {
        each.channel.send(record);
      }
    }
  }

  /// Makes the rank at the other end of `channel`, if there is one, throw `cause`.
  [[gnu::cold]] static void send_failure(Channel& channel, const failure& cause) {
    if (channel) {
      channel.send(
          make_record(message_tag::failed, failure_record(cause, Channel::longest_error_text)));
    }
  }

  [[gnu::cold]] void send_failure_to_peers(const failure& cause) {
    for (peer& each : peers_) {
      send_failure(each.channel, cause);
    }
  }

  /// Handles a record from `rank`, and throws if it reports a failure.
  [[gnu::cold]] void handle(int rank, std::string_view record) {
    const auto tag = record.empty() ? message_tag::none : static_cast<message_tag>(record.front());
    const std::string_view body = record.substr(record.empty() ? 0 : 1);
    if (tag == message_tag::failed) {
      record_reader cause(body);
      raise_failure_of(rank, read_failure(cause));
    }
    if (tag == message_tag::missing) {
      missing_ = body;
      return;
    }
    if (rank_ != 0) {
      missing_.clear();
    }
    at(rank).last_step = tag;
    at(rank).body = body;
  }

  /// Handles all records that have arrived, and returns whether every peer has sent the step that
  /// wait_for() awaits. Throws if a peer has failed or ended.
  [[gnu::cold]] bool poll() {
    bool all_have_sent = true;
    for (int rank = first_peer(); rank < peers_end(); ++rank) {
      peer& each = at(rank);
      while (const std::optional<std::string> record = each.channel.receive()) {
        handle(rank, *record);
      }
      if (each.channel.has_ended() && each.last_step != message_tag::go) {
        raise_peer_error(rank, {"rank ", rank, " ended while the ranks were connecting"});
      }
      all_have_sent = all_have_sent && each.last_step == awaited_;
    }
    return all_have_sent;
  }

  /// Waits, under the watchdog, for the peers to send `step`. It alternates between `is_done()`,
  /// which normally ends with poll(), and `rest(pause)`, which normally calls sleep().
  [[gnu::cold]] void wait_for(message_tag step, function_ref<bool()> is_done,
                              function_ref<void(seconds)> rest) {
    awaited_ = step;
    missing_.clear();
    const seconds interval = watch_.longest_sleep();
    const backoff_policy pace{.fraction = 1.0 / 4, .shortest = seconds(0), .longest = interval};
    seconds next_report = interval;
    const auto rest_and_report = [&](seconds waited) {
      rest(pace.pause_after(waited));
      if (rank_ == 0 && waited >= next_report) {
        report_missing();
        next_report = waited + interval;
      }
    };
    watch_.wait_slowly(is_done, rest_and_report, [&] { return absent_ranks(); });
  }

  /// Sleeps for about `limit`, or until a channel or one of `sockets` has something to do.
  [[gnu::cold]] void sleep(std::vector<pollfd>& sockets, seconds limit) const {
    for (const peer& each : peers_) {
      if (each.channel && !each.channel.has_ended()) {
        sockets.push_back(each.channel.poll_request());
      }
    }
    wait_readable(sockets, limit);
  }

 private:
  struct peer {
    Channel channel;
    message_tag last_step = message_tag::none;
    std::string body;
  };

  [[nodiscard]] int first_peer() const { return rank_ == 0 ? 1 : 0; }
  [[nodiscard]] int peers_end() const { return static_cast<int>(peers_.size()); }
  [[nodiscard]] peer& at(int rank) { return peers_[static_cast<std::size_t>(rank)]; }

  /// A lack of resources is one rank's problem, so the message gets the number of that rank. Rank 0
  /// passes messages on, and those that start with "rank" have a number already.
  [[noreturn, gnu::cold]] static void raise_failure_of(int sender, const failure& cause) {
    if (cause.kind != failure::category::resource) {
      cause.raise();
    }
    const bool names_rank = cause.what.starts_with("rank ");
    raise<relayed_resource_error>({names_rank ? "" : concat({"rank ", sender, ": "}), cause.what});
  }

  /// Returns why the sender of `hello` cannot join the group, or an empty string if it can.
  [[nodiscard, gnu::cold]] std::string validate(const rank_identity& hello) {
    constexpr const char* hint = "; do two jobs share a job name (HVCORE_JOB)?";
    if (hello.version != protocol_version) {
      return concat({"rank ", hello.rank, " speaks hvcore protocol ", hello.version, " but rank 0 ",
                     protocol_version, "; build all ranks with the same hvcore"});
    }
    if (hello.size != size_ || hello.rank < 1 || hello.rank >= size_) {
      return concat({"rank ", hello.rank, " expects a group of ", hello.size, " but rank 0 one of ",
                     size_, hint});
    }
    if (at(hello.rank).channel) {
      return concat({"two processes claim to be rank ", hello.rank, hint});
    }
    return {};
  }

  /// Returns the ranks that the current step is waiting for. A rank other than 0 knows them only
  /// from the `missing` message, and otherwise names rank 0.
  [[nodiscard, gnu::cold]] std::vector<int> absent_ranks() {
    std::vector<int> ranks;
    if (rank_ != 0 && !missing_.empty()) {
      for (record_reader listed(missing_); !listed.empty();) {
        ranks.push_back(listed.read_value<int>());
      }
      return ranks;
    }
    for (int rank = first_peer(); rank < peers_end(); ++rank) {
      if (at(rank).last_step != awaited_) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  /// On rank 0, tells the ranks that have sent the current step who has not, so that their stall
  /// reports and timeouts can name those ranks too. The late ranks themselves are not told, since
  /// they may not be reading.
  [[gnu::cold]] void report_missing() {
    const std::vector<int> ranks = absent_ranks();
    const std::string_view list = text_in(bytes_of(ranks.data(), ranks.size()));
    if (list == missing_) {
      return;
    }
    missing_ = list;
    const std::string record = make_record(message_tag::missing, list);
    for (peer& each : peers_) {
      if (each.last_step == awaited_) {
        each.channel.send(record);
      }
    }
  }

  int rank_;
  int size_;
  const watchdog& watch_;
  std::vector<peer> peers_;  // Indexed by rank. On rank 0 the first entry is unused.
  message_tag awaited_ = message_tag::none;
  std::string missing_;  // The body of the last `missing` message of the current step.
};

}  // namespace hvcore::detail::bootstrap
