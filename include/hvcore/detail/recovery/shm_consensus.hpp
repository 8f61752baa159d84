// Survivor consensus on shared memory: after a communicator has ended, the remaining ranks decide
// who is left. All ranks see the same memory, so there can be no split brain and no quorum is
// needed.
#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/os/backoff.hpp>
#include <hvcore/detail/recovery/errors.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail {

/// A word in shared memory that holds one rank's latest vote. It starts at zero.
using vote_word = std::atomic<std::uint32_t>;

/// The ranks that take part in the consensus. `can_vote(rank)` is false once it is certain that the
/// rank will never vote, so that nobody has to wait for it.
template <class Group>
concept voting_group = requires(const Group& group, int rank) {
  { group.rank() } -> std::same_as<int>;
  { group.size() } -> std::same_as<int>;
  { group.vote_of(rank) } -> std::same_as<vote_word&>;
  { group.can_vote(rank) } -> std::same_as<bool>;
};

/// In each round, either a rank writes its vote to its word, or another rank that has stopped
/// waiting for it marks the word as excluded. Both use compare-and-swap, so only one of the two
/// happens, and all ranks see which. An excluded rank stays excluded in later rounds.
class shm_consensus {
 public:
  /// Runs one round. Throws timeout_error if the other ranks have excluded this one.
  vote_result decide(const voting_group auto& group, bool vote, const watchdog& watch) {
    vote_word& own = group.vote_of(group.rank());
    std::uint32_t last = own.load() & ~excluded_bit;
    ++round_;
    own.compare_exchange_strong(last, round_ * round_unit | (vote ? yes_bit : 0));
    await_votes(group, watch);

    bool unanimous = true;
    for (int rank = 0; rank < group.size(); ++rank) {
      vote_word& shared = group.vote_of(rank);
      std::uint32_t word = shared.load();
      while (!is_settled(word) && !shared.compare_exchange_weak(word, word | excluded_bit)) {
      }
      // A word that is already in a later round counts as a no. That is correct, because a rank
      // starts another round only if this one was not unanimous.
      const bool was_member = round_of(word) + 1 >= round_;
      unanimous &= !was_member || (word & ~excluded_bit) == (round_ * round_unit | yes_bit);
    }
    if ((own.load() & excluded_bit) != 0) {
      raise_left_out(group.rank());
    }
    return {members(group), unanimous};
  }

  /// Returns the ranks that voted in the last round, in order.
  [[nodiscard]] std::vector<int> members(const voting_group auto& group) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < group.size(); ++rank) {
      if (round_of(group.vote_of(rank).load()) >= round_) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  /// Throws peer_error if a member has gone, or has already voted against the group that the
  /// members are forming.
  void check_members(const voting_group auto& group) const {
    for (const int rank : members(group)) {
      const std::uint32_t word = group.vote_of(rank).load();
      const bool has_voted = round_of(word) > round_;
      if (has_voted ? (word & yes_bit) == 0 : !group.can_vote(rank)) {
        raise_lost_in_recovery(rank);
      }
    }
  }

  /// Returns the number of the last round. The first is 1.
  [[nodiscard]] std::uint32_t round() const { return round_; }

 private:
  // A vote word holds two flags, and above them the round in which its rank last voted.
  static constexpr std::uint32_t excluded_bit = 1;
  static constexpr std::uint32_t yes_bit = 2;
  static constexpr std::uint32_t round_unit = 4;

  static std::uint32_t round_of(std::uint32_t word) { return word / round_unit; }

  /// Returns whether the rank has voted in the current round or has been excluded.
  [[nodiscard]] bool is_settled(std::uint32_t word) const {
    return round_of(word) >= round_ || (word & excluded_bit) != 0;
  }

  /// Waits until every rank that can vote has done so, or until the time limit.
  void await_votes(const voting_group auto& group, const watchdog& watch) const {
    const auto awaited = [&] {
      std::vector<int> ranks;
      for (int rank = 0; rank < group.size(); ++rank) {
        if (!is_settled(group.vote_of(rank).load()) && group.can_vote(rank)) {
          ranks.push_back(rank);
        }
      }
      return ranks;
    };
    backoff pause;
    watch.wait_for_survivors(round_ == 1, awaited, [&] { pause.sleep(); });
  }

  std::uint32_t round_ = 0;
};

}  // namespace hvcore::detail
