// Lets one kernel launch process many arrays. Each array is cut into tiles of equal size, and each
// block processes one tile, so the load is balanced even if the arrays differ greatly in size.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hvcore/detail/kernels/cuda/element.hpp>

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

namespace HVCORE_CUDA_NAMESPACE {

/// `count` consecutive elements, which are read at `from` and written at `to`.
struct run {
  const std::byte* from;
  std::byte* to;
  std::size_t count;
};

inline constexpr std::size_t packs_per_thread = 4;

/// Returns how many packs of `width` elements a thread should hold at once, if each element takes
/// `bytes` bytes of registers.
constexpr std::size_t depth_for(std::size_t width, std::size_t bytes) {
  return std::clamp<std::size_t>(64 / (width * bytes), 1, packs_per_thread);
}

/// The runs of one launch. The table is a kernel argument, so a launch needs no separate copy to
/// the GPU, and no memory that must outlive the call.
struct run_table {
  static constexpr std::uint32_t capacity = 100;

  /// Appends a run to a table that is not full. `width` is the number of elements in a pack of the
  /// kernel.
  void add(const run& next, std::size_t width) {
    const std::size_t tile = width * packs_per_thread * block_size;
    tile_ends[size] = tiles() + static_cast<std::uint32_t>((next.count + tile - 1) / tile);
    runs[size++] = next;
  }

  [[nodiscard]] bool is_full() const { return size == capacity; }
  [[nodiscard]] std::uint32_t tiles() const { return size != 0 ? tile_ends[size - 1] : 0; }

  std::uint32_t size = 0;
  std::uint32_t tile_ends[capacity];  ///< For each run, the number of tiles up to its end.
  run runs[capacity];
};

/// Processes the calling block's tile, by calling `work(run, fragment)` for each fragment. Packs of
/// `Width` elements of type `To` are placed so that their stores are aligned. The first block of a
/// run also processes the single elements before the first pack and after the last.
template <class To, std::size_t Width, std::size_t Depth, class Work>
__device__ void process_tile(const run_table& table, const Work& work) {
  // Find the run that holds this tile, by binary search.
  std::uint32_t first = 0;
  for (std::uint32_t last = table.size - 1; first < last;) {
    const std::uint32_t middle = (first + last) / 2;
    if (blockIdx.x < table.tile_ends[middle]) {
      last = middle;
    } else {
      first = middle + 1;
    }
  }
  const run own = table.runs[first];
  const std::size_t tile = blockIdx.x - (first != 0 ? table.tile_ends[first - 1] : 0);

  const std::size_t gap = (0 - reinterpret_cast<std::uintptr_t>(own.to)) / sizeof(To) % Width;
  const std::size_t head = gap < own.count ? gap : own.count;
  const std::size_t tail = own.count - (own.count - head) % Width;
  const std::size_t start = head + (tile * packs_per_thread * block_size + threadIdx.x) * Width;
  constexpr std::size_t step = block_size * Width;

  const bool is_whole = start + (packs_per_thread - 1) * step < tail;
#pragma unroll 1
  for (std::size_t i = 0; i < packs_per_thread && start + i * step < tail;
       i += is_whole ? Depth : 1) {
    if (is_whole) {
      work(own, fragment<Width, Depth>{start + i * step});
    } else {
      work(own, fragment<Width>{start + i * step});
    }
  }

  const std::size_t single = threadIdx.x < head ? threadIdx.x : tail + (threadIdx.x - head);
  if (tile == 0 && single < own.count) {
    work(own, fragment<1>{single});
  }
}

}  // namespace HVCORE_CUDA_NAMESPACE

// NOLINTEND(*-avoid-c-arrays)
