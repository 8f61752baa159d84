// Seeded simulations of several negotiators, with random orders, evictions, mismatches and joins.

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/negotiation/negotiator.hpp>

#include "support/catch.hpp"

namespace {

using hvcore::const_bytes;
using hvcore::detail::match;
using hvcore::detail::negotiator;
using hvcore::detail::proposal;
using hvcore::detail::round_outcome;

struct simulated_call : proposal {
  std::size_t step = 0;
};

/// Submits one step's calls, a few at a time; then the next step's; and in the end joins.
struct simulated_rank {
  simulated_rank(int rank, int size, std::size_t capacity) : calls(rank, size, capacity) {}

  [[nodiscard]] bool can_act() const {
    return step < steps.size() ? submitted < steps[step].size() || calls.is_idle() : !has_joined;
  }

  void act() {
    if (step == steps.size()) {
      has_joined = true;
      calls.join();
    } else if (submitted < steps[step].size()) {
      calls.submit(steps[step][submitted++]);
    } else {
      ++step;
      submitted = 0;
    }
  }

  negotiator calls;
  std::vector<std::vector<simulated_call>> steps;
  std::size_t step = 0;
  std::size_t submitted = 0;
  bool has_joined = false;
  bool progressed = false;
};

class simulation {
 public:
  explicit simulation(unsigned seed) : random_(seed) {
    const int size = 1 + static_cast<int>(random_() % 7);
    const std::size_t capacity = std::array{0, 1, 4, 70, 4096}[random_() % 5];
    for (int rank = 0; rank < size; ++rank) {
      ranks_.emplace_back(rank, size, capacity);
    }
  }

  void run_epoch() {
    std::size_t unmatched = draw_steps();
    for (bool all_joined = false; !all_joined;) {
      // As in the engine, a round takes place only if some rank has a reason to start it.
      const auto wants_round = [](const simulated_rank& rank) {
        return rank.calls.has_news() || (rank.progressed && !rank.calls.is_idle());
      };
      for (simulated_rank& rank : ranks_) {
        for (auto moves = random_() % 3 * (random_() % 20); moves != 0 && rank.can_act(); --moves) {
          rank.act();
        }
      }
      if (std::ranges::any_of(ranks_, wants_round)) {
        all_joined = run_round(unmatched);
      } else {
        REQUIRE(std::ranges::any_of(ranks_, &simulated_rank::can_act));
      }
    }
    REQUIRE(unmatched == 0);
  }

  std::size_t cache_hits = 0;
  std::size_t disputes = 0;

 private:
  /// Returns how many matches there must be.
  std::size_t draw_steps() {
    for (simulated_rank& rank : ranks_) {
      rank.steps.assign(random_() % 2 == 0 ? 4 : random_() % 5, {});
      rank.step = rank.submitted = 0;
      rank.has_joined = false;
    }
    std::size_t total = 0;
    std::vector<int> names(100);
    std::iota(names.begin(), names.end(), 0);
    for (std::size_t step = 0; step < 4; ++step) {
      std::shuffle(names.begin(), names.end(), random_);
      const std::span chosen(names.data(), random_() % 100);
      const std::uint64_t usual_digest = random_() % 8 == 0 ? 2 : 1;
      bool anyone_runs = false;
      for (simulated_rank& rank : ranks_) {
        if (step < rank.steps.size()) {
          rank.steps[step] = draw_calls(chosen, step, usual_digest);
          anyone_runs = true;
        }
      }
      total += anyone_runs ? chosen.size() : 0;
    }
    return total;
  }

  std::vector<simulated_call> draw_calls(std::span<int> names, std::size_t step,
                                         std::uint64_t usual_digest) {
    std::shuffle(names.begin(), names.end(), random_);
    std::vector<simulated_call> calls;
    for (const int name : names) {
      const std::uint64_t key = name % 10 == 0
                                    ? hvcore::detail::unnamed_key(step, name)
                                    : hvcore::detail::hashes_of(std::to_string(name)).key;
      calls.push_back({{.key = key, .digest = random_() % 50 == 0 ? 3 : usual_digest}, step});
    }
    return calls;
  }

  /// Either every message as it is, or all merged along a random tree.
  std::vector<std::vector<std::byte>> exchange() {
    std::vector<std::vector<std::byte>> messages;
    for (simulated_rank& rank : ranks_) {
      const const_bytes own = rank.calls.compose(0);
      messages.emplace_back(own.begin(), own.end());
    }
    for (const bool merges = random_() % 2 == 0; merges && messages.size() > 1;
         messages.pop_back()) {
      std::shuffle(messages.begin(), messages.end(), random_);
      std::vector<std::byte> merged;
      hvcore::merge_messages(messages.front(), messages.back(), merged);
      messages.front() = merged;
    }
    return messages;
  }

  /// Returns whether the round completed a join.
  bool run_round(std::size_t& unmatched) {
    const std::vector<std::vector<std::byte>> sent = exchange();
    const std::vector<const_bytes> messages(sent.begin(), sent.end());
    std::vector<const round_outcome*> outcomes;
    for (simulated_rank& rank : ranks_) {
      outcomes.push_back(&rank.calls.absorb(messages));
      rank.progressed = outcomes.back()->progressed;
      REQUIRE(outcomes.back()->matches.size() == outcomes.front()->matches.size());
      REQUIRE(outcomes.back()->last_joined == outcomes.front()->last_joined);
    }
    for (std::size_t index = 0; index < outcomes.front()->matches.size(); ++index, --unmatched) {
      REQUIRE(is_sound(outcomes, index));
    }
    return outcomes.front()->last_joined >= 0;
  }

  /// All ranks see the match alike; exactly those that run its step have a call in it; and it is
  /// in doubt if a digest differs or a rank is missing.
  bool is_sound(const std::vector<const round_outcome*>& outcomes, std::size_t index) {
    const match& first = outcomes.front()->matches[index];
    std::vector<const simulated_call*> calls;
    for (const round_outcome* outcome : outcomes) {
      const match& own = outcome->matches[index];
      if (own.key != first.key || own.needs_resolution != first.needs_resolution) {
        return false;
      }
      if (own.local != nullptr) {
        calls.push_back(static_cast<const simulated_call*>(own.local));
      }
    }
    const std::size_t step = calls.at(0)->step;
    const auto runs_step = [&](const simulated_rank& rank) { return step < rank.steps.size(); };
    const auto belongs = [&](auto* call) { return call->step == step && call->key == first.key; };
    const auto differs = [&](auto* call) { return call->digest != calls.front()->digest; };
    const bool disputed = std::ranges::any_of(calls, differs);
    cache_hits += first.cached ? 1 : 0;
    disputes += disputed ? 1 : 0;
    return std::ssize(calls) == std::ranges::count_if(ranks_, runs_step) &&
           std::ranges::all_of(calls, belongs) &&
           first.needs_resolution == (disputed || calls.size() < ranks_.size());
  }

  std::mt19937 random_;
  std::vector<simulated_rank> ranks_;
};

}  // namespace

TEST_CASE("every character of a name counts towards both of its hashes") {
  std::set<std::uint64_t> hashes;
  for (std::size_t size = 1; size <= 40; ++size) {
    for (std::size_t changed = 0; changed <= size; ++changed) {
      std::string name(size + 1, 'a');
      name[changed] = 'b';
      name.pop_back();
      const auto [key, proof] = hvcore::detail::hashes_of(name);
      REQUIRE(hashes.insert(key).second);
      REQUIRE(hashes.insert(proof | 1).second);
    }
  }
}

TEST_CASE("ranks reach the same matches, and all of them, in any order") {
  std::size_t cache_hits = 0;
  std::size_t disputes = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    simulation job(seed);
    for (int epoch = 0; epoch < 3; ++epoch) {
      job.run_epoch();
    }
    cache_hits += job.cache_hits;
    disputes += job.disputes;
  }
  CHECK(cache_hits > 10'000);
  CHECK(disputes > 1000);
}

TEST_CASE("a steady step is one bit a call, however many ranks there are") {
  constexpr int size = 64;
  std::vector<negotiator> ranks;
  std::vector<std::vector<proposal>> calls(size, std::vector<proposal>(1000));
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back(rank, size, 4096);
  }
  // A new call, too, takes as much room in the merged message as it does in one rank's.
  for (const std::size_t most_bytes : {21'000, 150}) {
    std::vector<std::byte> all;
    for (std::size_t rank = 0; rank < size; ++rank) {
      for (std::size_t i = 0; i < calls[rank].size(); ++i) {
        calls[rank][i] = {.key = hvcore::detail::hashes_of(std::to_string(i)).key, .digest = 1};
        ranks[rank].submit(calls[rank][i]);
      }
      const const_bytes own = ranks[rank].compose(0);
      const std::vector<std::byte> before = std::exchange(all, {own.begin(), own.end()});
      if (rank != 0) {
        hvcore::merge_messages(before, own, all);
      }
    }
    CHECK(all.size() < most_bytes);
    for (negotiator& rank : ranks) {
      CHECK(rank.absorb(std::array{const_bytes(all)}).matches.size() == 1000);
    }
  }
}
