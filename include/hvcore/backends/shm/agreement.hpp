#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include <hvcore/backends/shm/team.hpp>

namespace hvcore::detail::shm {

/// Settles who is left of a team that has ended.
///
/// Each rank has one word. In every round either the rank casts its ballot there, or another that
/// has given up on it strikes it out. Both compare and swap, so all see the same one happen.
class agreement {
 public:
  vote_result decide(const team& ranks, bool vote, const watchdog& watch) {
    ballot& own = ranks.state(ranks.rank()).ballot;
    std::uint32_t last = own.load() & ~struck_out;
    ++round_;
    own.compare_exchange_strong(last, round_ * per_round | (vote ? yes : 0));
    await_ballots(ranks, watch);

    bool unanimous = true;
    for (int rank = 0; rank < ranks.size(); ++rank) {
      ballot& box = ranks.state(rank).ballot;
      std::uint32_t word = box.load();
      while (!is_settled(word) && !box.compare_exchange_weak(word, word | struck_out)) {
      }
      // A rank is in a later round only if this one was not unanimous.
      const bool was_member = word / per_round + 1 >= round_;
      unanimous &= !was_member || (word & ~struck_out) == (round_ * per_round | yes);
    }
    if ((own.load() & struck_out) != 0) {
      raise_left_out(ranks.rank());
    }
    return {members(ranks), unanimous};
  }

  /// As of the last decision.
  [[nodiscard]] std::vector<int> members(const team& ranks) const {
    return ranks.ranks_where(
        [&](int rank) { return ranks.state(rank).ballot.load() / per_round >= round_; });
  }

  /// Throws if a member has gone, or has voted against the group that is being formed.
  void check_members(const team& ranks) const {
    for (const int rank : members(ranks)) {
      const std::uint32_t word = ranks.state(rank).ballot.load();
      const bool has_voted = word / per_round > round_;
      if (has_voted ? (word & yes) == 0 : ranks.has_retired(rank)) {
        raise_lost_in_recovery(rank);
      }
    }
  }

  [[nodiscard]] std::uint32_t round() const { return round_; }

 private:
  using ballot = std::atomic<std::uint32_t>;

  static constexpr std::uint32_t struck_out = 1;
  static constexpr std::uint32_t yes = 2;
  static constexpr std::uint32_t per_round = 4;

  [[nodiscard]] bool is_settled(std::uint32_t word) const {
    return word / per_round >= round_ || (word & struck_out) != 0;
  }

  void await_ballots(const team& ranks, const watchdog& watch) const {
    const auto is_awaited = [&](int rank) {
      return !is_settled(ranks.state(rank).ballot.load()) && !ranks.has_retired(rank);
    };
    growing_pause pause;
    watch.wait_for_survivors(
        round_ == 1, [&] { return ranks.ranks_where(is_awaited); }, [&] { pause.sleep(); });
  }

  std::uint32_t round_ = 0;
};

}  // namespace hvcore::detail::shm
