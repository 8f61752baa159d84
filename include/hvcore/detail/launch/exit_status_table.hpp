// The shared memory in which spawned ranks report how they ended, so that spawn() can throw the
// original error of a failed job.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <new>
#include <string>
#include <string_view>

#include <hvcore/detail/os/futex.hpp>
#include <hvcore/detail/os/memory.hpp>
#include <hvcore/error.hpp>

namespace hvcore::detail {

/// Has one entry for each process or thread of a job. A rank writes its own entry, and the
/// supervisor writes it only after the rank has exited.
class exit_status_table {
 public:
  [[gnu::cold]] explicit exit_status_table(int capacity)
      : capacity_(capacity),
        memory_(sizeof(entry) * static_cast<std::size_t>(capacity + 1), MAP_SHARED | MAP_ANONYMOUS),
        totals_(new(memory_.data()) totals) {
    for (int index = 0; index < capacity; ++index) {
      new (&at(index)) entry;
    }
  }

  /// Records why a rank failed, unless it has failed before.
  [[gnu::cold]] void record_failure(int index, const failure& cause) {
    entry& own = at(index);
    if (!has_failed(index)) {
      own.kind = cause.kind;
      own.lost_rank = cause.rank;
      own.length = cause.what.copy(own.what.data(), own.what.size());
      own.failure_order.store(++totals_->failures);  // This publishes the fields above.
    }
  }

  /// Records that a rank has returned or thrown and is about to exit, and wakes the supervisor.
  void mark_finished(int index) {
    at(index).finished.store(true);
    ++totals_->finished;
    futex_wake(totals_->finished);
  }

  [[nodiscard]] bool has_finished(int index) const { return at(index).finished.load(); }
  [[nodiscard]] bool has_failed(int index) const { return at(index).failure_order.load() != 0; }
  [[nodiscard]] std::uint32_t finished_count() const { return totals_->finished.load(); }

  /// Returns whether raise_first_failure() would throw. The count of failures cannot answer that,
  /// because it rises before the entry is complete, and the rank could be killed in between.
  [[nodiscard]] bool anyone_failed() const { return first_failure() >= 0; }

  /// Returns whether the only known failures are peer errors, while the rank that the first of them
  /// blames is still running. That rank is probably unwinding, and will then report the cause.
  [[nodiscard, gnu::cold]] bool root_cause_is_pending() const {
    const int first = first_failure();
    if (first < 0 || at(first).kind != failure::category::peer) {
      return false;
    }
    const int lost = at(first).lost_rank;
    return lost >= 0 && lost < capacity_ && !has_finished(lost) && !has_failed(lost);
  }

  /// Sleeps while finished_count() is `count`, for at most `limit`.
  void sleep(std::uint32_t count, std::chrono::nanoseconds limit) {
    futex_wait(totals_->finished, count, limit);
  }

  /// Returns whether a failed rank failed only because it lost, or waited too long for, another.
  [[nodiscard]] bool blames_another(int index) const {
    const failure::category kind = at(index).kind;
    return kind == failure::category::peer || kind == failure::category::timeout;
  }

  /// Throws the failure that best explains the others, if any rank has failed.
  void raise_first_failure() const {
    if (const int first = first_failure(); first >= 0) {
      raise_failure_of(first);
    }
  }

  /// Throws the failure of a rank. A backend_error, a crash and an exception that is not hvcore's
  /// all become a plain hvcore::error. The other errors keep their type.
  [[noreturn, gnu::cold]] void raise_failure_of(int index) const {
    const entry& cause = at(index);
    const std::string what =
        concat({"rank ", index, " failed: ", std::string_view(cause.what.data(), cause.length)});
    if (cause.kind == failure::category::backend) {
      raise<error>({what});
    }
    make_failure(cause.kind, cause.lost_rank, {what}).raise();
  }

 private:
  /// The totals lie at the start of the memory, in the space of one entry.
  struct totals {
    futex_word finished;
    std::atomic<std::uint32_t> failures;
  };

  struct entry {
    std::atomic<bool> finished;
    std::atomic<std::uint32_t> failure_order;  ///< It is 1 for the first to fail, and 0 for none.
    failure::category kind;
    int lost_rank;
    std::size_t length;
    std::array<char, 8000> what;
  };

  /// Returns the index of the first rank that failed, or -1. A peer error is the consequence of
  /// another failure, so it counts as later than every other kind.
  [[nodiscard, gnu::cold]] int first_failure() const {
    const auto precedence = [&](int index) {
      const bool is_consequence = at(index).kind == failure::category::peer;
      return at(index).failure_order.load() + (is_consequence ? capacity_ : 0);
    };
    int first = -1;
    for (int index = 0; index < capacity_; ++index) {
      if (has_failed(index) && (first < 0 || precedence(index) < precedence(first))) {
        first = index;
      }
    }
    return first;
  }

  [[nodiscard]] entry& at(int index) const {
    return reinterpret_cast<entry*>(memory_.data())[index + 1];
  }

  int capacity_;
  mapping memory_;
  totals* totals_;
};

}  // namespace hvcore::detail
