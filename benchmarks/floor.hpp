// The floor of an allreduce on shared memory: two ranks sum floats with no negotiation, no checks,
// no timeout and no sleeping. hvcore cannot be expected to beat the best of these methods.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <span>

#include <hvcore/backends/mpi.hpp>

namespace benchmark {

/// Adds `other` to `own`, and also leaves the sums in `other` if `to_both` is set.
#if defined(__x86_64__)
[[gnu::target("avx2")]]
#endif
inline void add_floats(float* own, float* other, std::size_t count, bool to_both) {
  using lanes [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
  constexpr std::size_t width = sizeof(lanes) / sizeof(float);
  std::size_t at = 0;
  for (; at + width <= count; at += width) {
    const lanes sum = *reinterpret_cast<lanes*>(own + at) + *reinterpret_cast<lanes*>(other + at);
    *reinterpret_cast<lanes*>(own + at) = sum;
    if (to_both) {
      *reinterpret_cast<lanes*>(other + at) = sum;
    }
  }
  for (; at < count; ++at) {
    own[at] += other[at];
    if (to_both) {
      other[at] = own[at];
    }
  }
}

/// Both ranks of MPI_COMM_WORLD must construct it, call it and destroy it together. Every method
/// sums in place.
class unchecked_allreduce {
 public:
  /// `count` is the number of floats in shared_tensor().
  explicit unchecked_allreduce(std::size_t count) : count_(count) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    const std::size_t bytes = sizeof(part) + count * sizeof(float);
    void* start = nullptr;
    MPI_Win_allocate_shared(static_cast<MPI_Aint>(bytes + 2 * alignof(part)), 1, MPI_INFO_NULL,
                            MPI_COMM_WORLD, static_cast<void*>(&start), &window_);
    own_ = new (part_of(rank_)) part;
    MPI_Barrier(MPI_COMM_WORLD);
    peer_ = static_cast<part*>(part_of(1 - rank_));
  }

  unchecked_allreduce(const unchecked_allreduce&) = delete;
  unchecked_allreduce& operator=(const unchecked_allreduce&) = delete;
  ~unchecked_allreduce() { MPI_Win_free(&window_); }

  /// Each rank passes all its data to the other, which takes one synchronisation for each chunk.
  void by_copying_all(std::span<float> data) {
    for (std::size_t first = 0; first < data.size(); first += chunk) {
      const std::size_t count = std::min(chunk, data.size() - first);
      const std::size_t slot = meetings_ % own_->slots.size();
      std::memcpy(own_->slots[slot].data(), &data[first], count * sizeof(float));
      meet();
      add_floats(&data[first], peer_->slots[slot].data(), count, false);
    }
  }

  /// Each rank sums one half, and returns the sums in the slot in which the values came.
  void by_copying_halves(std::span<float> data) {
    const std::span kept = half_of(data, rank_);
    const std::span given = half_of(data, 1 - rank_);
    for (std::size_t first = 0; first < kept.size(); first += chunk) {
      const std::size_t count = std::min(chunk, kept.size() - first);
      std::memcpy(own_->shuttle.data(), &given[first], count * sizeof(float));
      meet();
      add_floats(&kept[first], peer_->shuttle.data(), count, true);
      meet();
      std::memcpy(&given[first], own_->shuttle.data(), count * sizeof(float));
    }
  }

  /// Returns a tensor that the other rank can reach, like one in a fusion buffer.
  [[nodiscard]] std::span<float> shared_tensor() const { return tensor_of(own_); }

  /// Each rank sums one half of both ranks' shared_tensor().
  void without_copying() {
    const std::span own = half_of(tensor_of(own_), rank_);
    meet();
    add_floats(own.data(), half_of(tensor_of(peer_), rank_).data(), own.size(), true);
    meet();
  }

 private:
  static constexpr std::size_t chunk = 16384;
  using slot_array = std::array<float, chunk>;

  /// A rank's part of the shared memory. Its tensor follows.
  struct alignas(4096) part {
    std::atomic<std::uint64_t> meetings = 0;
    alignas(128) std::array<slot_array, 4> slots;
    slot_array shuttle;
  };

  [[nodiscard]] void* part_of(int rank) const {
    void* start = nullptr;
    MPI_Aint size = 0;
    int unit = 0;
    MPI_Win_shared_query(window_, rank, &size, &unit, static_cast<void*>(&start));
    auto space = static_cast<std::size_t>(size);
    return std::align(alignof(part), sizeof(part), start, space);
  }

  [[nodiscard]] std::span<float> tensor_of(part* owner) const {
    return {reinterpret_cast<float*>(owner + 1), count_};
  }

  /// The number of elements must be even.
  static std::span<float> half_of(std::span<float> data, int rank) {
    return rank == 0 ? data.first(data.size() / 2) : data.last(data.size() / 2);
  }

  void meet() {
    own_->meetings.store(++meetings_, std::memory_order_release);
    while (peer_->meetings.load(std::memory_order_acquire) < meetings_) {
      hvcore::detail::cpu_relax();
    }
  }

  std::size_t count_;
  int rank_ = 0;
  MPI_Win window_ = MPI_WIN_NULL;
  part* own_ = nullptr;
  part* peer_ = nullptr;
  std::uint64_t meetings_ = 0;
};

}  // namespace benchmark
