// Survivor consensus between hosts: after a failure, the ranks that are left agree on who they are,
// by messages on the out-of-band connections.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/control/oob_connections.hpp>
#include <hvcore/detail/recovery/errors.hpp>
#include <hvcore/detail/support/environment.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/support/hash.hpp>
#include <hvcore/detail/support/record.hpp>

namespace hvcore::detail {

/// Decides which ranks of a group that has ended go on together, and connects them again.
///
/// In a round, every rank sends its vote to every other. A rank may die halfway through that, so
/// the ranks may count different votes. Each rank therefore adopts the decisions of the lower ranks
/// in order, and sends the result to the higher ranks. All ranks end with the decision of the
/// lowest rank that lived to send its own to all.
///
/// That holds only if a rank that the others give up on is really gone. One that is merely stopped
/// or cut off may decide otherwise. So the ranks that go on must also be a quorum, in which a rank
/// counts against them unless it is known to have died.
///
/// The last round decides whether to keep a new group, and the ranks may disagree about that too.
/// Some then go on in the new group and the others in the old one. Each side closes its connections
/// in the other group, and must not be taken for dead there, so it first announces its move.
///
/// tests/recovery/consensus.pml is a model of this protocol. Keep the two in step.
class network_consensus {
  using oob_connections = control::oob_connections;
  using oob_tag = control::oob_tag;

 public:
  explicit network_consensus(oob_connections& oob) : oob_(oob), members_(oob.other_ranks()) {
    members_.insert(std::ranges::upper_bound(members_, oob.rank()), oob.rank());
  }

  /// Runs one round; see shrinking_backend::agree(). Throws if this rank is excluded, or if the
  /// ranks that it can reach are not a quorum.
  vote_result decide(bool vote, const shrink_options& options, const watchdog& watch) {
    ++round_;
    for (const int rank : other_members()) {
      send(rank, oob_tag::vote, vote ? yes : no);
    }
    vote_result outcome = count_votes(vote, watch);
    check_quorum(outcome.ranks, options);
    adopt_lower_decisions(outcome, watch);
    if (!contains(outcome.ranks, oob_.rank())) {
      raise_left_out(oob_.rank());
    }
    check_quorum(outcome.ranks, options);
    send_decision(outcome);
    members_ = outcome.ranks;
    if (const std::shared_ptr<oob_connections> formed = std::exchange(formed_, {}).lock()) {
      (outcome.unanimous ? oob_ : *formed).announce_move();
    }
    return outcome;
  }

  /// Makes new out-of-band connections among the ranks of the last decision, who must all call
  /// this. Throws if one of them is lost meanwhile. The next decide() may use the result, so no
  /// other thread may use it during that call.
  std::shared_ptr<oob_connections> reconnect(const watchdog& watch) {
    bootstrap::bootstrap_listener listener;
    ip_address address = oob_.address();
    if (members_.size() > 1) {
      listener = bootstrap::bootstrap_listener(address);
      address = listener.address();
    }
    return form_group([&](function_ref<void()> check_health) {
      return std::make_shared<oob_connections>(gather_addresses(address, watch), listener, watch,
                                               check_health);
    });
  }

  /// Does what reconnect() does, but leaves it to `connect(check_health)` to make the connections,
  /// which may include further ranks. It must call `check_health` while it waits.
  std::shared_ptr<oob_connections> form_group(
      function_ref<std::shared_ptr<oob_connections>(function_ref<void()>)> connect) {
    std::shared_ptr<oob_connections> formed = connect([&] { check_members(seconds::zero()); });
    formed_ = formed;
    return formed;
  }

 private:
  static constexpr const char* yes = "yes";
  static constexpr const char* no = "no";

  static bool contains(const std::vector<int>& sorted_ranks, int rank) {
    return std::ranges::binary_search(sorted_ranks, rank);
  }

  [[nodiscard]] std::vector<int> other_members() const {
    std::vector<int> ranks = members_;
    std::erase(ranks, oob_.rank());
    return ranks;
  }

  /// Sends `body` behind the number of the current round.
  void send(int rank, oob_tag tag, std::string_view body) {
    oob_.send(rank, tag, std::string(text_in(bytes_of(round_))).append(body));
  }

  /// Returns the message with `tag` that `rank` sent in `round`, if it has arrived. Those of
  /// earlier rounds are discarded.
  std::optional<std::string> peek(int rank, oob_tag tag, std::uint32_t round) {
    while (const std::string* const next = oob_.peek(rank, tag)) {
      if (const auto sent_in = record_reader(*next).read_value<std::uint32_t>(); sent_in >= round) {
        return sent_in == round ? std::optional(next->substr(sizeof(round))) : std::nullopt;
      }
      oob_.take(rank, tag);
    }
    return std::nullopt;
  }

  /// Waits up to `limit` for messages, and throws if a member has excluded this rank.
  void receive_messages(seconds limit) {
    oob_.sleep(limit);
    for (const int rank : other_members()) {
      if (oob_.peek(rank, oob_tag::excluded) != nullptr) {
        raise_left_out(oob_.rank());
      }
    }
  }

  /// Waits until each member has voted, has died or is overdue, and returns those who voted.
  vote_result count_votes(bool own_vote, const watchdog& watch) {
    const auto awaited = [&] {
      return oob_.ranks_where([&](int rank) {
        return contains(members_, rank) && !oob_.has_ended(rank) &&
               !peek(rank, oob_tag::vote, round_);
      });
    };
    receive_messages(seconds::zero());
    watch.wait_for_survivors(round_ == 1, awaited,
                             [&] { receive_messages(watch.longest_sleep()); });
    vote_result counted{.unanimous = true};
    for (const int rank : members_) {
      const std::optional<std::string> vote = rank == oob_.rank()
                                                  ? std::string(own_vote ? yes : no)
                                                  : peek(rank, oob_tag::vote, round_);
      if (vote) {
        counted.ranks.push_back(rank);
      }
      counted.unanimous = counted.unanimous && vote == yes;
    }
    return counted;
  }

  void adopt_lower_decisions(vote_result& outcome, const watchdog& watch) {
    bool is_own_count = true;
    const std::vector<int> voters = outcome.ranks;
    for (const int rank : std::span(voters.begin(), std::ranges::find(voters, oob_.rank()))) {
      if (const std::optional<std::string> record = await_decision_of(rank, watch)) {
        record_reader decision(*record);
        outcome = read_decision(decision);
        is_own_count = false;
        continue;
      }
      send(rank, oob_tag::excluded, {});
      // An adopted decision must stay as it is, because another rank may have acted on it already.
      if (is_own_count) {
        std::erase(outcome.ranks, rank);
        outcome.unanimous = false;
      }
    }
  }

  [[nodiscard]] vote_result read_decision(record_reader& record) const {
    vote_result decision{.unanimous = record.read_value<char>() != 0};
    for (int previous = -1; !record.empty(); previous = decision.ranks.back()) {
      const int rank = decision.ranks.emplace_back(record.read_value<int>());
      if (rank <= previous || rank >= oob_.size()) {
        raise<backend_error>({"a decision from another rank is malformed"});
      }
    }
    return decision;
  }

  /// Returns the decision of `rank`, or nothing if that rank has died or is overdue.
  std::optional<std::string> await_decision_of(int rank, const watchdog& watch) {
    const auto awaited = [&] {
      const bool is_due = !peek(rank, oob_tag::decision, round_) && !oob_.has_ended(rank);
      return is_due ? std::vector{rank} : std::vector<int>();
    };
    watch.wait_for_survivors(false, awaited, [&] { receive_messages(watch.longest_sleep()); });
    return peek(rank, oob_tag::decision, round_);
  }

  void send_decision(const vote_result& outcome) {
    std::string decision;
    write_value(decision, outcome.unanimous);
    decision += text_in(bytes_of(outcome.ranks.data(), outcome.ranks.size()));
    for (const int rank : other_members()) {
      if (!contains(outcome.ranks, rank)) {
        send(rank, oob_tag::excluded, {});
      } else if (rank > oob_.rank()) {
        send(rank, oob_tag::decision, decision);
      }
    }
  }

  /// Throws unless `present` outnumbers the ranks that may be going on without them. In a tie, the
  /// side with the lowest rank wins.
  ///
  /// The count covers the whole original group, not just the members of the last round. A vote may
  /// arrive long after it was cast, so a minority could otherwise exclude the ranks of the other
  /// side one at a time.
  void check_quorum(const std::vector<int>& present, const shrink_options& options) const {
    const std::vector<int> silent = oob_.ranks_where(
        [&](int rank) { return !contains(present, rank) && !oob_.is_known_gone(rank); });
    if (options.needs_majority && needs_majority_ && !silent.empty() &&
        (silent.size() > present.size() ||
         (silent.size() == present.size() && silent.front() < present.front()))) {
      raise<timeout_error>(
          {rank_list(present), " cannot go on: ", rank_list(silent),
           " did not answer, and may be going on behind a broken link. To take "
           "that risk, set HVCORE_NEEDS_MAJORITY=0 or turn off shrink_options::needs_majority."});
    }
  }

  /// Sends `own` to the other members, and returns the addresses at which all of them listen.
  bootstrap::address_table gather_addresses(const ip_address& own, const watchdog& watch) {
    const std::string own_record(text_in(bytes_of(own)));
    for (const int rank : other_members()) {
      send(rank, oob_tag::listener_address, own_record);
    }
    const auto absent = [&] {
      return oob_.ranks_where([&](int rank) {
        return contains(members_, rank) && !peek(rank, oob_tag::listener_address, round_);
      });
    };
    watch.wait_slowly([&] { return absent().empty(); },
                      [&](seconds) { check_members(watch.longest_sleep()); }, absent);
    const std::uint64_t token = hasher(oob_.token())
                                    .add(round_)
                                    .add(text_in(bytes_of(members_.data(), members_.size())))
                                    .value();
    bootstrap::address_table table{.rank = index_of(oob_.rank(), members_), .token = token};
    for (const int rank : members_) {
      const std::string record = peek(rank, oob_tag::listener_address, round_).value_or(own_record);
      table.addresses.push_back(record_reader(record).read_value<ip_address>());
    }
    return table;
  }

  /// Waits up to `limit` for messages. Throws if a member has died, or has already voted against
  /// the group that is being formed.
  void check_members(seconds limit) {
    receive_messages(limit);
    for (const int rank : other_members()) {
      const std::optional<std::string> vote = peek(rank, oob_tag::vote, round_ + 1);
      if (vote ? *vote != yes : oob_.has_ended(rank)) {
        raise_lost_in_recovery(rank);
      }
    }
  }

  oob_connections& oob_;
  bool needs_majority_ = variable("HVCORE_NEEDS_MAJORITY").as_switch(true);
  std::vector<int> members_;  // The ranks of the last decision, in order, including this one.
  std::uint32_t round_ = 0;
  std::weak_ptr<oob_connections> formed_;  // The new group on which the next round votes.
};

}  // namespace hvcore::detail
