#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <new>
#include <string_view>
#include <utility>

#include <hvcore/error.hpp>
#include <hvcore/platform/futex.hpp>
#include <hvcore/platform/memory.hpp>

namespace hvcore::detail {

/// Where spawned ranks, processes or threads, say how they ended.
class scoreboard {
 public:
  [[gnu::cold]] explicit scoreboard(int ranks)
      : ranks_(ranks),
        memory_(sizeof(entry) * static_cast<std::size_t>(ranks + 1), MAP_SHARED | MAP_ANONYMOUS),
        totals_(new(memory_.data()) totals) {
    for (int rank = 0; rank < ranks; ++rank) {
      new (&at(rank)) entry;
    }
  }

  /// Keeps a rank's first failure. It takes its place in the order before the others can see it.
  [[gnu::cold]] void record(int rank, const failure& cause) {
    entry& own = at(rank);
    if (!has_failed(rank)) {
      own.kind = cause.kind;
      own.lost_rank = cause.rank;
      own.length = cause.what.copy(own.what.data(), own.what.size());
      own.order.store(++totals_->failures);
    }
  }

  void mark_ended(int rank) {
    at(rank).ended.store(true);
    ++totals_->ended;
    futex_wake(totals_->ended);
  }

  [[nodiscard]] bool has_ended(int rank) const { return at(rank).ended.load(); }
  [[nodiscard]] bool has_failed(int rank) const { return at(rank).order.load() != 0; }
  [[nodiscard]] bool anyone_failed() const { return totals_->failures.load() != 0; }
  [[nodiscard]] std::uint32_t ended_count() const { return totals_->ended.load(); }

  /// Whether all that is known is that a rank left, and that rank, still unwinding, may yet say
  /// why.
  [[nodiscard, gnu::cold]] bool awaits_a_reason() const {
    const int first = first_failure();
    const int lost =
        first >= 0 && at(first).kind == failure::category::peer ? at(first).lost_rank : -1;
    return lost >= 0 && lost < ranks_ && !has_ended(lost) && !has_failed(lost);
  }

  /// Sleeps while ended_count() is `count`.
  void sleep(std::uint32_t count, std::chrono::nanoseconds limit) {
    futex_wait(totals_->ended, count, limit);
  }

  [[nodiscard]] bool blames_another(int rank) const {
    return at(rank).kind == failure::category::peer || at(rank).kind == failure::category::timeout;
  }

  void raise_first_failure() const {
    if (const int first = first_failure(); first >= 0) {
      raise_failure_of(first);
    }
  }

  /// A rank's error keeps its type if that is hvcore's.
  [[noreturn, gnu::cold]] void raise_failure_of(int rank) const {
    const entry& cause = at(rank);
    const text what =
        concat({"rank ", rank, " failed: ", std::string_view(cause.what.data(), cause.length)});
    if (cause.kind == failure::category::backend) {
      raise<error>({what});
    }
    make_failure(cause.kind, cause.lost_rank, {what}).raise();
  }

 private:
  struct totals {
    futex_word ended;
    std::atomic<std::uint32_t> failures;
  };

  struct entry {
    std::atomic<bool> ended;
    std::atomic<std::uint32_t> order;  ///< Among the failures, from 1.
    failure::category kind;
    int lost_rank;
    std::size_t length;
    std::array<char, 8000> what;
  };

  /// Its rank, or -1. Losing a peer is a consequence, so any other failure comes before that.
  [[nodiscard, gnu::cold]] int first_failure() const {
    const auto precedence = [&](int rank) {
      return at(rank).order.load() + (at(rank).kind == failure::category::peer ? ranks_ : 0);
    };
    int first = -1;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (has_failed(rank) && (first < 0 || precedence(rank) < precedence(first))) {
        first = rank;
      }
    }
    return first;
  }

  [[nodiscard]] entry& at(int rank) const {
    return reinterpret_cast<entry*>(memory_.data())[rank + 1];
  }

  int ranks_;
  mapping memory_;
  totals* totals_;
};

}  // namespace hvcore::detail
