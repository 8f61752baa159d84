// How a rank finds rank 0 at the start of the TCP rendezvous.
#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/bootstrap_listener.hpp>
#include <hvcore/detail/bootstrap/job_secret.hpp>
#include <hvcore/detail/bootstrap/rendezvous_store.hpp>
#include <hvcore/detail/bootstrap/star_rendezvous.hpp>
#include <hvcore/detail/bootstrap/tcp_channel.hpp>

namespace hvcore::detail::bootstrap {

/// Sends a hello to each candidate of a rendezvous_store, again and again, until rank 0 replies.
///
/// A connection that has taken the hello stays open while other candidates are tried. It may lead
/// to another program, which will never reply. But it may also lead to a slow rank 0, which would
/// take the end of the connection for the death of this rank.
class root_search {
 public:
  /// The connection to rank 0, and the first record of the rendezvous that came on it.
  struct result {
    tcp_channel channel;
    std::string reply;
    std::size_t candidate = 0;
  };

  /// `store` and `secret` must outlive this object.
  root_search(rendezvous_store& store, const job_secret& secret, int rank, int size)
      : store_(store),
        secret_(secret),
        hello_{.rank = rank,
               .size = size,
               .sender = static_cast<std::uint16_t>(random_token()),
               .has_secret = secret.is_set()} {}

  /// Checks the attempts that are under way, and starts further ones. Does not block, except to
  /// look up a name. Throws mismatch_error if rank 0 rejects this rank.
  std::optional<result> poll() {
    for (attempt& each : attempts_) {
      if (std::optional<std::string> reply = read_reply(each)) {
        result found{std::move(each.channel), std::move(*reply), each.candidate};
        attempts_.clear();
        return found;
      }
    }
    std::erase_if(attempts_, [&](attempt& each) { return is_useless(each); });
    // The first candidate is nearly always the right one, so only the others take turns.
    try_candidate(0);
    if (store_.candidates() > 1) {
      try_candidate(1 + turn_++ % (store_.candidates() - 1));
    }
    return std::nullopt;
  }

  /// Leaves a candidate out of the search, until skip_none() is called.
  void skip(std::size_t candidate) { skipped_.push_back(candidate); }
  void skip_none() { skipped_.clear(); }

  /// Appends the sockets that a caller should wait for before it calls poll() again.
  void list_sockets(std::vector<pollfd>& sockets) const {
    for (const attempt& each : attempts_) {
      sockets.push_back(each.channel.poll_request());
    }
  }

  /// Says, for an error message, where this rank has looked and what it found there.
  [[nodiscard]] std::string describe() const {
    return concat({"Rank ", hello_.rank, " looked for it at ", store_.describe(), ".",
                   has_met_other_job_ ? " A rank 0 of another job answered there." : ""});
  }

 private:
  /// Beyond this number the oldest attempts are given up, which saves file descriptors.
  static constexpr std::size_t most_attempts = 64;
  static constexpr std::chrono::seconds review_interval{2};

  struct attempt {
    std::size_t candidate;
    std::uint64_t key;
    tcp_channel channel;
    clock::time_point next_review;
  };

  void try_candidate(std::size_t candidate) {
    if (std::ranges::find(attempts_, candidate, &attempt::candidate) != attempts_.end() ||
        std::ranges::find(skipped_, candidate) != skipped_.end()) {
      return;
    }
    const std::vector<root_endpoint> endpoints = store_.look_up(candidate);
    if (endpoints.empty()) {
      return;
    }
    // A name may have several addresses, of which only some can be reached.
    const root_endpoint& next = endpoints[tries_[candidate]++ % endpoints.size()];
    tcp_channel channel{tcp_connection(next.address)};
    hello_.key = next.key;
    channel.send(hello_.record());
    if (attempts_.size() == most_attempts) {
      attempts_.pop_front();
    }
    attempts_.push_back({candidate, next.key, std::move(channel), clock::now() + review_interval});
  }

  /// Returns the reply that `tried` got, if it is one of rank 0's messages in the rendezvous.
  std::optional<std::string> read_reply(attempt& tried) {
    std::optional<std::string> reply = tried.channel.receive();
    if (!reply) {
      return std::nullopt;
    }
    if (*reply == bootstrap_listener::secret_request) {
      tried.channel.send(secret_.text());
      return std::nullopt;
    }
    if (*reply == bootstrap_listener::wrong_secret_reply) {
      job_secret::mismatch().raise();
    }
    if (*reply == bootstrap_listener::wrong_key_reply) {
      has_met_other_job_ = true;
      if (store_.is_exact()) {
        raise<mismatch_error>({"the rank 0 at ", store_.describe(), " belongs to another job"});
      }
    }
    const auto tag = static_cast<message_tag>(reply->c_str()[0]);
    if (tag == message_tag::missing || tag == welcome_step || tag == message_tag::failed) {
      return reply;
    }
    tried.channel = {};
    return std::nullopt;
  }

  bool is_useless(attempt& tried) {
    if (!tried.channel || tried.channel.has_ended()) {
      return true;
    }
    if (clock::now() < tried.next_review) {
      return false;
    }
    tried.next_review = clock::now() + review_interval;
    // A connection that has still not taken the hello is unlikely ever to come about. A new key in
    // the store means that the old one was left over from an earlier run.
    const std::vector<root_endpoint> now = store_.look_up(tried.candidate);
    return tried.channel.has_unsent() || (!now.empty() && now.front().key != tried.key);
  }

  rendezvous_store& store_;
  const job_secret& secret_;
  tcp_hello hello_;
  std::deque<attempt> attempts_;
  std::vector<std::size_t> tries_ = std::vector<std::size_t>(store_.candidates());
  std::vector<std::size_t> skipped_;
  std::size_t turn_ = 0;
  bool has_met_other_job_ = false;
};

}  // namespace hvcore::detail::bootstrap
