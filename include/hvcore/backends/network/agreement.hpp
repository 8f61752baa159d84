#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/backends/network/lifelines.hpp>
#include <hvcore/support/hash.hpp>

namespace hvcore::detail::network {

/// Settles who is left of a group that has ended, and connects them anew.
///
/// All send their ballots to all. Since a rank may die half-way through that, each then takes over
/// the verdicts of the ranks before it, in order, and sends the result to those after it. So all
/// end with the verdict of the first rank that lives to send its own.
///
/// That is sound if a rank that is given up on is really gone. One that is only silent is told to
/// go; in case it cannot hear that, the side that goes on must be the larger.
class agreement {
 public:
  explicit agreement(lifelines& lines) : lines_(lines), members_(lines.others()) {
    members_.insert(std::ranges::upper_bound(members_, lines.rank()), lines.rank());
  }

  vote_result decide(bool vote, const shrink_options& options, const watchdog& watch) {
    ++round_;
    for (const int rank : others(members_)) {
      send(rank, topic::ballot, vote ? yes : "no");
    }
    vote_result outcome = count_ballots(vote, watch);
    check_majority(outcome.ranks, options);
    adopt_earlier_verdicts(outcome, watch);
    if (!contains(outcome.ranks, lines_.rank())) {
      raise_left_out(lines_.rank());
    }
    check_majority(outcome.ranks, options);
    announce(outcome);
    members_ = outcome.ranks;
    return outcome;
  }

  /// Among the ranks of the last decision.
  std::unique_ptr<lifelines> reconnect(const watchdog& watch) {
    door own(members_.size() > 1 ? door(lines_.address()) : door());
    const ip_address address = members_.size() > 1 ? own.address() : lines_.address();
    const std::string offer(text_in(bytes_of(address)));
    for (const int rank : others(members_)) {
      send(rank, topic::address, offer);
    }
    const auto absent = [&] {
      return lines_.ranks_where([&](int rank) {
        return contains(members_, rank) && !peek(rank, topic::address, round_);
      });
    };
    watch.wait_slowly([&] { return absent().empty(); },
                      [&](seconds) { check_members(watch.longest_sleep()); }, absent);
    const std::uint64_t token = hasher(lines_.token())
                                    .add(round_)
                                    .add(text_in(bytes_of(members_.data(), members_.size())))
                                    .value();
    roster next{index_of(lines_.rank(), members_), token, {}};
    for (const int rank : members_) {
      const std::string given = peek(rank, topic::address, round_).value_or(offer);
      next.doors.push_back(record_reader(given).read_value<ip_address>());
    }
    return std::make_unique<lifelines>(next, own, watch, [&] { check_members(seconds::zero()); });
  }

 private:
  static constexpr const char* yes = "yes";

  static bool contains(const std::vector<int>& ranks, int rank) {
    return std::ranges::binary_search(ranks, rank);
  }

  [[nodiscard]] std::vector<int> others(std::vector<int> ranks) const {
    std::erase(ranks, lines_.rank());
    return ranks;
  }

  void send(int rank, topic about, std::string_view body) {
    lines_.send(rank, about, std::string(text_in(bytes_of(round_))).append(body));
  }

  /// Drops what the rank sent for earlier rounds.
  std::optional<std::string> peek(int rank, topic about, std::uint32_t round) {
    while (const std::string* const next = lines_.peek(rank, about)) {
      if (const auto sent_in = record_reader(*next).read_value<std::uint32_t>(); sent_in >= round) {
        return sent_in == round ? std::optional(next->substr(sizeof(round))) : std::nullopt;
      }
      lines_.take(rank, about);
    }
    return std::nullopt;
  }

  void listen(seconds limit) {
    lines_.sleep(limit);
    for (const int rank : others(members_)) {
      if (lines_.peek(rank, topic::left_out) != nullptr) {
        raise_left_out(lines_.rank());
      }
    }
  }

  vote_result count_ballots(bool vote, const watchdog& watch) {
    const auto awaited = [&] {
      return lines_.ranks_where([&](int rank) {
        return contains(members_, rank) && !lines_.has_ended(rank) &&
               !peek(rank, topic::ballot, round_);
      });
    };
    listen(seconds::zero());
    watch.wait_for_survivors(round_ == 1, awaited, [&] { listen(watch.longest_sleep()); });
    vote_result counted{.unanimous = true};
    for (const int rank : members_) {
      const std::optional<std::string> ballot = rank == lines_.rank()
                                                    ? std::string(vote ? yes : "no")
                                                    : peek(rank, topic::ballot, round_);
      if (ballot) {
        counted.ranks.push_back(rank);
      }
      counted.unanimous = counted.unanimous && ballot == yes;
    }
    return counted;
  }

  void adopt_earlier_verdicts(vote_result& outcome, const watchdog& watch) {
    bool is_own = true;
    const std::vector<int> voters = outcome.ranks;
    for (const int rank : std::span(voters.begin(), std::ranges::find(voters, lines_.rank()))) {
      if (const std::optional<std::string> record = await_verdict_of(rank, watch)) {
        record_reader verdict(*record);
        outcome = {.unanimous = verdict.read_value<bool>()};
        while (!verdict.empty()) {
          outcome.ranks.push_back(verdict.read_value<int>());
        }
        is_own = false;
        continue;
      }
      send(rank, topic::left_out, {});
      if (is_own) {  // Another rank may have acted on any other.
        std::erase(outcome.ranks, rank);
        outcome.unanimous = false;
      }
    }
  }

  std::optional<std::string> await_verdict_of(int rank, const watchdog& watch) {
    const auto awaited = [&] {
      const bool is_due = !peek(rank, topic::verdict, round_) && !lines_.has_ended(rank);
      return is_due ? std::vector{rank} : std::vector<int>();
    };
    watch.wait_for_survivors(false, awaited, [&] { listen(watch.longest_sleep()); });
    return peek(rank, topic::verdict, round_);
  }

  void announce(const vote_result& outcome) {
    text verdict;
    write_value(verdict, outcome.unanimous);
    verdict += text_in(bytes_of(outcome.ranks.data(), outcome.ranks.size()));
    for (const int rank : others(members_)) {
      if (!contains(outcome.ranks, rank)) {
        send(rank, topic::left_out, {});
      } else if (rank > lines_.rank()) {
        send(rank, topic::verdict, verdict);
      }
    }
  }

  /// Of the whole group, not of the last round's: a ballot may have come long after it was cast, so
  /// a side could otherwise shed its opponents one at a time.
  void check_majority(const std::vector<int>& present, const shrink_options& options) const {
    const std::vector<int> silent = lines_.ranks_where(
        [&](int rank) { return !contains(present, rank) && !lines_.is_known_gone(rank); });
    if (options.needs_majority && !silent.empty() &&
        (silent.size() > present.size() ||
         (silent.size() == present.size() && silent.front() < present.front()))) {
      raise<timeout_error>({rank_list(present), " cannot go on: ", rank_list(silent),
                            " did not answer, and may be going on behind a broken link. To take "
                            "that risk, turn off shrink_options::needs_majority."});
    }
  }

  /// Throws if a member has gone, or has voted against the group that is being formed.
  void check_members(seconds pause) {
    listen(pause);
    for (const int rank : others(members_)) {
      const std::optional<std::string> ballot = peek(rank, topic::ballot, round_ + 1);
      if (ballot ? *ballot != yes : lines_.has_ended(rank)) {
        raise_lost_in_recovery(rank);
      }
    }
  }

  lifelines& lines_;
  std::vector<int> members_;  // In order, this rank among them.
  std::uint32_t round_ = 0;
};

}  // namespace hvcore::detail::network
