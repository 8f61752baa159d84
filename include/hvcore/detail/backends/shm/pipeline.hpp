// The data path on shared memory. A transfer of any size is cut into chunks, which stream through
// the few fixed slots that each rank has in the segment.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hvcore/detail/backends/shm/failure_detector.hpp>
#include <hvcore/detail/backends/shm/shm_segment.hpp>
#include <hvcore/detail/backends/shm/signalling.hpp>
#include <hvcore/detail/kernels/cpu/line_copy.hpp>
#include <hvcore/detail/support/buffer.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail::shm {

/// A slot holds one chunk, and is divided into one piece for each rank. Every collective applies
/// three steps to each chunk:
///
///   fill     A rank writes to its own slot.
///   consume  Once all ranks have filled, a rank reads its piece of the other ranks' slots, and may
///            overwrite that piece.
///   collect  Once all ranks have consumed, a rank reads its own slot again, which is then free.
///
/// Each step runs one chunk behind the previous step, so a rank seldom has to wait. All ranks must
/// run the same transfers with the same number of chunks. A transfer ends with every slot free.
class pipeline {
 public:
  pipeline(const shm_segment& shm, failure_detector& detector, const watchdog& watch,
           std::size_t chunk_size)
      : shm_(shm), detector_(detector), watch_(watch) {
    set_chunk_size(chunk_size);
  }

  /// Sets the size of a piece, where 0 means the most that a slot allows. All ranks must call it
  /// between the same two transfers.
  void set_chunk_size(std::size_t chunk_size) {
    const std::size_t share = shm_.slot_size() / static_cast<std::size_t>(size());
    const std::size_t bytes = chunk_size == 0 ? share : std::min(chunk_size, share);
    piece_size_ = bytes / cache_line * cache_line;
  }

  [[nodiscard]] int rank() const { return shm_.rank(); }
  [[nodiscard]] int size() const { return shm_.size(); }

  /// Returns how many bytes one rank passes to one other rank in a chunk.
  [[nodiscard]] std::size_t piece_size() const { return piece_size_; }

  /// Returns the piece of `owner`'s slot that is meant for `reader`.
  [[nodiscard]] std::byte* piece(std::size_t chunk, int owner, int reader) const {
    return shm_.slot(owner, chunk % shm_segment::slot_count) +
           static_cast<std::size_t>(reader) * piece_size_;
  }

  /// Calls `visit(rank)` for each of the other ranks. Every rank starts with its successor, so
  /// that the ranks do not all access the same memory at once.
  template <class Visit>
  void for_each_peer(Visit visit) const {
    for (int next = rank() + 1; next < rank() + size(); ++next) {
      visit(next < size() ? next : next - size());
    }
  }

  /// A step is called with the index of a chunk within the transfer.
  using step = function_ref<void(std::size_t)>;

  /// Runs a transfer of `chunks` chunks. Throws if a rank is lost or the wait for one times out.
  [[gnu::noinline]] void run(std::size_t chunks, step fill, step consume, step collect) {
    static_assert(shm_segment::slot_count == 3, "one slot for each step");
    rank_state& own = shm_.state(rank());
    // The ranks that last read the counters hold their cache lines. Fetching those back during the
    // first step takes two misses off a short transfer.
    prefetch_for_write(&own.filled, sizeof(counter));
    prefetch_for_write(&own.consumed, sizeof(counter));
    for (std::size_t chunk = 0; chunk < chunks + 2; ++chunk) {
      if (chunk < chunks) {
        fill(chunk);
        publish(shm_, own.filled, count_after(chunk));
      }
      if (chunk >= 1 && chunk - 1 < chunks) {
        await_all(&rank_state::filled, count_after(chunk - 1));
        consume(chunk - 1);
        publish(shm_, own.consumed, count_after(chunk - 1));
      }
      if (chunk >= 2) {
        await_all(&rank_state::consumed, count_after(chunk - 2));
        collect(chunk - 2);
      }
    }
    chunks_done_ += static_cast<std::uint32_t>(chunks);
  }

  void run(std::size_t chunks, step fill, step consume) {
    run(chunks, fill, consume, [](std::size_t) {});
  }

  /// Returns when every rank has called it. What the ranks wrote before the call is then visible.
  void barrier() {
    rank_state& own = shm_.state(rank());
    ++chunks_done_;
    // `filled` must keep up with `consumed`, or it would appear to be ahead after enough barriers,
    // since comparisons wrap. Relaxed is enough, because no rank waits for this value.
    own.filled.store(chunks_done_, std::memory_order_relaxed);
    publish(shm_, own.consumed, chunks_done_);
    await_all(&rank_state::consumed, chunks_done_);
  }

 private:
  /// Returns the value that a counter has once its step has been applied to `chunk`.
  [[nodiscard]] std::uint32_t count_after(std::size_t chunk) const {
    return chunks_done_ + static_cast<std::uint32_t>(chunk) + 1;
  }

  /// Waits until the given counter of every other rank has reached `target`.
  [[gnu::noinline]] void await_all(counter rank_state::* count, std::uint32_t target) {
    const auto is_behind = [&](int peer) {
      return peer != rank() && !has_reached(shm_.state(peer).*count, target);
    };
    int next = 0;
    const auto all_arrived = [&] {
      while (next < size() && !is_behind(next)) {
        ++next;
      }
      return next == size();
    };
    const auto sleep = [&](seconds) {
      detector_.sleep_and_check(next, watch_.longest_sleep(), all_arrived, is_behind);
    };
    watch_.wait_until(all_arrived, sleep, [&] { return shm_.names_where(is_behind); });
  }

  const shm_segment& shm_;
  failure_detector& detector_;
  const watchdog& watch_;
  std::size_t piece_size_ = 0;
  std::uint32_t chunks_done_ = 0;
};

}  // namespace hvcore::detail::shm
