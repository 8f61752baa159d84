// Copies to and from shared memory that two cores use alternately. They work in whole cache lines,
// and are tuned to keep cache-coherence traffic low.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <hvcore/detail/kernels/cpu/processor.hpp>
#include <hvcore/detail/kernels/cpu/simd.hpp>
#include <hvcore/detail/kernels/cpu/stripes.hpp>
#include <hvcore/detail/support/buffer.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail {

/// Whether the destination of a copy will be read while it is still in the caches. For one that is
/// too large for that, non-temporal stores save the processor from reading each line before it
/// writes it.
enum class reuse : bool { soon, never };

/// A copy of whole cache lines, which may also write to each source line just after reading it.
struct line_job {
  reuse when;
  std::byte* to;
  const std::byte* from;
  std::size_t size;                  ///< In bytes, and a multiple of the cache line.
  std::byte* rewritten = nullptr;    ///< Equal to `from` if its lines are to be written, or null.
  const std::byte* given = nullptr;  ///< The new contents. If null, one byte per line is cleared.
};

#if defined(__NVCC__)
#pragma nv_diagnostic push
#pragma nv_diag_suppress unrecognized_gcc_pragma
#endif

struct line_copy {
  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void run(const line_job& original) {
    const line_job job = original;
    stripe_walk<block_size> walk(job.size, 2);
    // The plain copy has its own loop, because the branches in move() would slow it by a quarter.
    if (job.when == reuse::soon && job.rewritten == nullptr) {
      for (; !walk.is_over(); walk.advance()) {
        walk.prefetch(job.from);
        walk.prefetch(job.to);
        copy<VectorBytes, block_size>(job.to, job.from, walk.offset());
      }
    }
    for (; !walk.is_over(); walk.advance()) {
      walk.prefetch(job.from);
      if (job.when == reuse::soon) {
        walk.prefetch(job.to);
      }
      if (job.given != nullptr) {
        walk.prefetch(job.given);
      }
      move<VectorBytes>(job, walk.offset(), walk.offset() + block_size);
    }
    move<VectorBytes>(job, walk.end(), job.size);
  }

 private:
  static constexpr std::size_t block_size = 4 * cache_line;

  template <std::size_t VectorBytes, std::size_t Bytes>
  [[gnu::always_inline]] static void copy(std::byte* to, const std::byte* from,
                                          std::size_t offset) {
#pragma GCC unroll 16
    for (std::size_t at = 0; at < Bytes; at += VectorBytes) {
      simd<unsigned char, VectorBytes> values;
      std::memcpy(&values, from + offset + at, VectorBytes);
      std::memcpy(to + offset + at, &values, VectorBytes);
    }
  }

  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void move(const line_job& job, std::size_t first, std::size_t end) {
    for (std::size_t offset = first; offset < end; offset += cache_line) {
      if (job.when == reuse::never) {
        stream<VectorBytes>(job.to + offset, job.from + offset);
      } else {
        copy<VectorBytes, cache_line>(job.to, job.from, offset);
      }
      if (job.given != nullptr) {
        copy<VectorBytes, cache_line>(job.rewritten, job.given, offset);
      } else if (job.rewritten != nullptr) {
        job.rewritten[offset] = std::byte{0};
      }
    }
  }

  /// Copies one cache line with non-temporal stores. `to` must be the start of a line.
  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void stream([[maybe_unused]] std::byte* to,
                                            [[maybe_unused]] const std::byte* from) {
#if defined(__x86_64__)
    using part = simd<long long, VectorBytes == 16 ? 2 : 4>;
    for (std::size_t offset = 0; offset < cache_line; offset += sizeof(part)) {
      part values;
      std::memcpy(&values, from + offset, sizeof(part));
      store_non_temporal(*reinterpret_cast<part*>(to + offset), values);
    }
#endif
  }

#if defined(__x86_64__)
  static void store_non_temporal(simd<long long, 2>& to, const simd<long long, 2>& values) {
    asm("movntdq {%1, %0|%0, %1}" : "=m"(to) : "x"(values));
  }

  [[gnu::target("avx2")]] static void store_non_temporal(simd<long long, 4>& to,
                                                         const simd<long long, 4>& values) {
    asm("vmovntdq {%1, %0|%0, %1}" : "=m"(to) : "x"(values));
  }
#endif
};

#if defined(__NVCC__)
#pragma nv_diagnostic pop
#endif

[[gnu::noinline]] inline void run_line_job(const line_job& job) {
  run_vectorised<line_copy>(best_instruction_set(), job);
#if defined(__x86_64__)
  if (job.when == reuse::never) {
    // A release operation does not order non-temporal stores, so they need this fence.
    asm volatile("sfence" ::: "memory");
  }
#endif
}

/// Returns `wanted` if non-temporal stores pay off on this processor, and `soon` otherwise.
inline reuse possible_reuse(reuse wanted) {
  // On Intel Xeons, non-temporal stores are five times slower when they are mixed with stores to
  // lines that another core holds.
  return wanted == reuse::never && is_amd_processor() ? wanted : reuse::soon;
}

/// Returns how many bytes of `to` come before the part that a line_job can write. Non-temporal
/// stores are fastest if they fill one cache line after the other.
inline std::size_t unaligned_head(reuse when, mutable_bytes to) {
  const std::size_t to_next_line = -reinterpret_cast<std::uintptr_t>(to.data()) % cache_line;
  return when == reuse::never ? std::min(to_next_line, to.size()) : 0;
}

/// Starts to take exclusive ownership of a range's cache lines, so that a later write need not wait
/// for other cores to give them up.
inline void prefetch_for_write(const void* first, std::size_t size) {
  for (std::size_t offset = 0; offset < size; offset += cache_line) {
    const std::byte* const line = static_cast<const std::byte*>(first) + offset;
#if defined(__x86_64__)
    // Without -mprfchw, the builtin would prefetch only for reading.
    asm("prefetchw %0" : : "m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

/// Has the effect of copy_bytes(). For large sizes memcpy uses `rep movsb`, which on AMD processors
/// is several times slower when the two addresses have nearly the same offset in their pages. Large
/// blocks from malloc and mmap usually do.
[[gnu::noinline]] inline void copy_lines(std::byte* to, const std::byte* from, std::size_t size,
                                         reuse when = reuse::soon) {
  when = possible_reuse(when);
  const std::size_t head = unaligned_head(when, {to, size});
  const std::size_t lines = to == from ? 0 : (size - head) / cache_line * cache_line;
  const std::size_t tail = head + lines;
  copy_bytes(to, from, head);
  run_line_job({when, to + head, from + head, lines});
  copy_bytes(to + tail, from + tail, size - tail);
}

/// Copies the start of `shared` to `taken`, and then leaves `given` at the start of `shared`. Any
/// other bytes that were taken have unspecified values afterwards.
///
/// A plain read leaves each cache line in the shared state, so its writer must invalidate it before
/// writing again. On AMD processors that costs five times as much as the copy. Writing to a line
/// right after reading it transfers its ownership in one step.
inline void read_and_replace(std::byte* shared, mutable_bytes taken, const_bytes given,
                             reuse when = reuse::soon) {
  when = possible_reuse(when);
  if (const std::size_t head = unaligned_head(when, taken); head != 0) {
    copy_bytes(taken.data(), shared, head);
    copy_bytes(shared, given.data(), std::min(head, given.size()));
    shared += head;
    taken = taken.subspan(head);
    given = window(given, head, given.size());
  }
  const std::size_t lines = taken.size() / cache_line * cache_line;
  const std::size_t swapped = given.size() < lines ? given.size() / cache_line * cache_line : lines;
  run_line_job({when, taken.data(), shared, swapped, shared, given.data()});
  run_line_job({when, taken.data() + swapped, shared + swapped, lines - swapped, shared + swapped});
  copy_bytes(taken.data() + lines, shared + lines, taken.size() - lines);
  copy_lines(shared + swapped, given.data() + swapped, given.size() - swapped);
}

}  // namespace hvcore::detail
