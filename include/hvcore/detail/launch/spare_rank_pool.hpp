// The shared memory through which the supervisor, the survivors of a recovery and the spare
// processes arrange the replacement of lost ranks.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <hvcore/detail/os/backoff.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/os/futex.hpp>
#include <hvcore/detail/os/memory.hpp>
#include <hvcore/detail/recovery/spare_rank_source.hpp>

namespace hvcore::detail {

enum class process_state : std::uint8_t {
  unused,   ///< No process has this entry yet.
  spare,    ///< The process waits for an invitation from the survivors.
  active,   ///< The process is a rank.
  evicted,  ///< The survivors have gone on without the process, and the supervisor is to kill it.
  ended,    ///< The supervisor has reaped the process, and added any replacement to the pool.
};

/// Has an entry for every process that the supervisor may ever start. The supervisor makes the pool
/// before it forks, so that every process inherits the mapping.
class spare_rank_pool final : public spare_rank_source {
 public:
  struct entry {
    std::atomic<process_state> state;
    std::atomic<pid_t> pid;

    /// Set when the survivors' shrink() has counted the process as lost.
    std::atomic<bool> was_recovered_from;

    /// A spare sleeps on this count, which rises after the three fields below have been written.
    /// The spare may read a mix of two invitations. That only makes one attempt to join fail.
    futex_word invitation_count;
    std::atomic<std::uint64_t> job;
    std::atomic<int> rank;
    std::atomic<int> size;
  };

  explicit spare_rank_pool(int capacity)
      : memory_(static_cast<std::size_t>(capacity) * sizeof(entry), MAP_SHARED | MAP_ANONYMOUS),
        entries_(reinterpret_cast<entry*>(memory_.data()), static_cast<std::size_t>(capacity)) {
    std::uninitialized_value_construct(entries_.begin(), entries_.end());
  }

  entry& operator[](int index) const { return entries_[static_cast<std::size_t>(index)]; }

  int claim_spares(std::span<const pid_t> lost) override {
    for (entry& each : entries_) {
      if (std::ranges::find(lost, each.pid.load()) != lost.end()) {
        evict(each);
      }
    }
    // Once no entry is `evicted`, the replacements of all lost processes are in the pool.
    const auto is_evicted = [](const entry& each) { return each.state == process_state::evicted; };
    const clock::time_point deadline = clock::now() + eviction_timeout;
    for (backoff pause; std::ranges::any_of(entries_, is_evicted) && clock::now() < deadline;) {
      pause.sleep();
    }
    claimed_.clear();
    for (entry& each : entries_) {
      if (each.state == process_state::spare) {
        claimed_.push_back(&each);
      }
    }
    return static_cast<int>(claimed_.size());
  }

  void invite_claimed(std::uint64_t job, int first_rank) override {
    int rank = first_rank;
    for (entry* const each : claimed_) {
      each->job = job;
      each->rank = rank++;
      each->size = first_rank + static_cast<int>(claimed_.size());
      ++each->invitation_count;
      futex_wake(each->invitation_count);
    }
  }

  void check_claimed() const override {
    for (const entry* const each : claimed_) {
      if (each->state == process_state::ended) {
        raise<backend_error>(
            {"process ", each->pid.load(), ", which was to replace a rank, ended"});
      }
    }
  }

  /// The search runs backwards, because a new process may have the id of one that has ended.
  [[nodiscard]] int index_of_process(pid_t process) const override {
    int index = static_cast<int>(entries_.size()) - 1;
    while (index > 0 && (*this)[index].pid != process) {
      --index;
    }
    return index;
  }

 private:
  /// The survivors wait this long for an evicted process to die. If the kernel cannot end it in
  /// time, its replacement joins in some later recovery.
  static constexpr std::chrono::seconds eviction_timeout{10};

  static void evict(entry& lost) {
    lost.was_recovered_from = true;
    process_state seen = lost.state.load();
    while (seen != process_state::ended &&
           !lost.state.compare_exchange_weak(seen, process_state::evicted)) {
    }
  }

  mapping memory_;
  std::span<entry> entries_;
  std::vector<entry*> claimed_;  // This list is private to each process.
};

}  // namespace hvcore::detail
