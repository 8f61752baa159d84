#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <hvcore/backends/shm/recruiter.hpp>
#include <hvcore/platform/futex.hpp>
#include <hvcore/platform/memory.hpp>
#include <hvcore/platform/spin.hpp>

namespace hvcore::detail {

/// Where the processes that replace lost ranks wait to be taken in. It is shared memory with a seat
/// for every process that the supervisor may ever start.
class substitutes_bench final : public shm::recruiter {
 public:
  enum class status : std::uint8_t { unborn, waiting, playing, dismissed, ended };

  struct seat {
    std::atomic<status> state;
    std::atomic<pid_t> pid;
    std::atomic<bool> was_missed;    ///< By a shrink().
    futex_word invitations;          ///< Rises after the three below have been written.
    std::atomic<std::uint64_t> job;  ///< A torn read only makes one try fail.
    std::atomic<int> rank;
    std::atomic<int> size;
  };

  explicit substitutes_bench(std::size_t seats)
      : memory_(seats * sizeof(seat), MAP_SHARED | MAP_ANONYMOUS),
        seats_(reinterpret_cast<seat*>(memory_.data()), seats) {
    std::uninitialized_value_construct(seats_.begin(), seats_.end());
  }

  seat& operator[](std::size_t index) const { return seats_[index]; }

  /// The supervisor marks a seat ended only after it has seated any replacement.
  int muster(std::span<const pid_t> lost) override {
    for (seat& each : seats_) {
      if (std::ranges::find(lost, each.pid.load()) != lost.end()) {
        dismiss(each);
      }
    }
    const auto is_dismissed = [](const seat& each) { return each.state == status::dismissed; };
    const clock::time_point limit = clock::now() + longest_dismissal;
    for (growing_pause pause; std::ranges::any_of(seats_, is_dismissed) && clock::now() < limit;) {
      pause.sleep();
    }
    mustered_.clear();
    for (seat& each : seats_) {
      if (each.state == status::waiting) {
        mustered_.push_back(&each);
      }
    }
    return static_cast<int>(mustered_.size());
  }

  void invite(std::uint64_t job, int first) override {
    int rank = first;
    for (seat* const each : mustered_) {
      each->job = job;
      each->rank = rank++;
      each->size = first + static_cast<int>(mustered_.size());
      ++each->invitations;
      futex_wake(each->invitations);
    }
  }

  void check_newcomers() const override {
    for (const seat* const each : mustered_) {
      if (each->state == status::ended) {
        raise<backend_error>(
            {"process ", each->pid.load(), ", which was to replace a rank, ended"});
      }
    }
  }

 private:
  static void dismiss(seat& lost) {
    lost.was_missed = true;
    status seen = lost.state.load();
    while (seen != status::ended && !lost.state.compare_exchange_weak(seen, status::dismissed)) {
    }
  }

  /// A process that the kernel cannot end is replaced at some later loss.
  static constexpr std::chrono::seconds longest_dismissal{10};

  mapping memory_;
  std::span<seat> seats_;
  std::vector<seat*> mustered_;  // This process's own.
};

}  // namespace hvcore::detail
