#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include <hvcore/statistics.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// A total that the driver raises and any thread may read. With one writer at a time, it needs no
/// locked instruction.
class running_total {
 public:
  void operator+=(std::uint64_t amount) { value_.store(get() + amount, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_ = 0;
};

/// The live form of `statistics`.
struct counters {
  explicit counters(std::size_t ranks) : nanoseconds_waited_for(ranks) {}

  [[nodiscard]] statistics read() const {
    statistics now{calls.get(),  tensors.get(), bytes.get(),         batches.get(), fused.get(),
                   mapped.get(), rounds.get(),  control_bytes.get(), hits.get(),    misses.get()};
    for (const running_total& waited : nanoseconds_waited_for) {
      now.waited_for.emplace_back(std::chrono::nanoseconds(waited.get()));
    }
    return now;
  }

  running_total calls, tensors, bytes, batches, fused, mapped, rounds, control_bytes, hits, misses;
  lean_vector<running_total> nanoseconds_waited_for;
};

}  // namespace hvcore::detail
