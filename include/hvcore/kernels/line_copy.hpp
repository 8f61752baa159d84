// Copies to and from memory that two cores take turns to use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <hvcore/kernels/processor.hpp>
#include <hvcore/kernels/simd.hpp>
#include <hvcore/kernels/stripes.hpp>
#include <hvcore/support/buffer.hpp>
#include <hvcore/support/bytes.hpp>

namespace hvcore::detail {

/// Whether a destination is too large for the caches. Stores that bypass them save reading it
/// first.
enum class reuse : bool { soon, never };

struct line_job {
  reuse when;
  std::byte* to;
  const std::byte* from;
  std::size_t size;                  ///< Whole cache lines.
  std::byte* rewritten = nullptr;    ///< `from`, if each line is to be written after it is read.
  const std::byte* given = nullptr;  ///< What to write there; null for nothing in particular.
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
    // A loop of its own for the plain copy, which the choices in move() would slow by a quarter.
    if (job.when == reuse::soon && job.rewritten == nullptr) {
      for (; !walk.is_over(); walk.advance()) {
        walk.fetch_ahead(job.from);
        walk.fetch_ahead(job.to);
        copy<VectorBytes, block_size>(job.to, job.from, walk.offset());
      }
    }
    for (; !walk.is_over(); walk.advance()) {
      walk.fetch_ahead(job.from);
      if (job.when == reuse::soon) {
        walk.fetch_ahead(job.to);
      }
      if (job.given != nullptr) {
        walk.fetch_ahead(job.given);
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

  /// `to` is aligned to 16 bytes.
  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void stream([[maybe_unused]] std::byte* to,
                                            [[maybe_unused]] const std::byte* from) {
#if defined(__x86_64__)
    using part = simd<long long, 2>;
    for (std::size_t offset = 0; offset < cache_line; offset += sizeof(part)) {
      const auto values = load_unaligned<part>(from + offset);
      part& target = *reinterpret_cast<part*>(to + offset);
      if constexpr (VectorBytes == sizeof(part)) {
        asm("movntdq {%1, %0|%0, %1}" : "=m"(target) : "x"(values));
      } else {
        asm("vmovntdq {%1, %0|%0, %1}" : "=m"(target) : "x"(values));
      }
    }
#endif
  }
};

#if defined(__NVCC__)
#pragma nv_diagnostic pop
#endif

[[gnu::noinline]] inline void run_line_job(const line_job& job) {
  run_vectorised<line_copy>(best_instruction_set(), job);
#if defined(__x86_64__)
  if (job.when == reuse::never) {
    asm volatile("sfence" ::: "memory");  // No release orders such stores.
  }
#endif
}

/// `wanted`, if stores to `to` can bypass the caches to advantage.
inline reuse possible_reuse(reuse wanted, const std::byte* to) {
  // Among stores to another core's lines, streaming ones are five times slower on Intel's Xeons.
  const bool can_stream = is_amd_processor() && reinterpret_cast<std::uintptr_t>(to) % 16 == 0;
  return can_stream ? wanted : reuse::soon;
}

/// Starts to take lines out of other cores' caches, so that a later write need not wait for that.
inline void claim_lines(const void* first, std::size_t size) {
  for (std::size_t offset = 0; offset < size; offset += cache_line) {
    const std::byte* const line = static_cast<const std::byte*>(first) + offset;
#if defined(__x86_64__)
    asm("prefetchw %0" : : "m"(*line));  // The builtin would ask only to read, without -mprfchw.
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

/// As copy_bytes(). At these sizes memcpy uses `rep movsb`, which on AMD processors is several
/// times slower when the two addresses lie nearly alike in their pages, as malloc's and mmap's do.
[[gnu::noinline]] inline void copy_lines(std::byte* to, const std::byte* from, std::size_t size,
                                         reuse when = reuse::soon) {
  const std::size_t lines = to == from ? 0 : size / cache_line * cache_line;
  run_line_job({possible_reuse(when, to), to, from, lines});
  copy_bytes(to + lines, from + lines, size - lines);
}

/// Fills `taken` from the start of `shared`, and leaves `given` there. The rest of what was taken
/// is spoilt.
///
/// A plain read leaves each line shared, and its writer must invalidate it before writing again,
/// which on AMD processors costs five times the copy. Writing right after reading moves it whole.
inline void hand_over(std::byte* shared, mutable_bytes taken, const_bytes given,
                      reuse when = reuse::soon) {
  const std::size_t lines = taken.size() / cache_line * cache_line;
  const std::size_t swapped = given.size() < lines ? given.size() / cache_line * cache_line : lines;
  when = possible_reuse(when, taken.data());
  run_line_job({when, taken.data(), shared, swapped, shared, given.data()});
  run_line_job({when, taken.data() + swapped, shared + swapped, lines - swapped, shared + swapped});
  copy_bytes(taken.data() + lines, shared + lines, taken.size() - lines);
  copy_lines(shared + swapped, given.data() + swapped, given.size() - swapped);
}

}  // namespace hvcore::detail
