// Copies out of memory that another core has just written and will write again.
//
// A plain read leaves each cache line shared, and the writer must then invalidate it before it can
// go on, which on AMD processors costs five times the copy itself. Writing to a line right after
// reading it moves the line whole instead.
#pragma once

#include <cstddef>

#include <hvcore/kernels/simd.hpp>
#include <hvcore/support/buffer.hpp>
#include <hvcore/support/bytes.hpp>

namespace hvcore::detail {

struct handover_job {
  std::byte* shared;
  std::byte* taken;
  const std::byte* given;  ///< Null to give nothing in particular.
  std::size_t size;        ///< Whole cache lines.
};

struct line_handover {
  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void run(const handover_job& original) {
    using line = simd_block<unsigned char, VectorBytes, cache_line / VectorBytes>;
    const handover_job job = original;
    for (std::size_t offset = 0; offset < job.size; offset += cache_line) {
      line values;
      values.template load<unsigned char>(job.shared + offset);
      values.template store<unsigned char>({&job.taken, 1}, offset);
      if (job.given != nullptr) {
        values.template load<unsigned char>(job.given + offset);
        values.template store<unsigned char>({&job.shared, 1}, offset);
      } else {
        job.shared[offset] = std::byte{0};
      }
    }
  }
};

/// Fills `taken` from the start of `shared`, and leaves `given` there. The rest of what was taken
/// is spoilt.
inline void hand_over(std::byte* shared, mutable_bytes taken, const_bytes given) {
  const std::size_t lines = taken.size() / cache_line * cache_line;
  const std::size_t swapped = given.size() < lines ? given.size() / cache_line * cache_line : lines;
  const instruction_set set = best_instruction_set();
  run_vectorised<line_handover>(set, handover_job{shared, taken.data(), given.data(), swapped});
  run_vectorised<line_handover>(
      set, handover_job{shared + swapped, taken.data() + swapped, nullptr, lines - swapped});
  copy_bytes(taken.data() + lines, shared + lines, taken.size() - lines);
  copy_bytes(shared + swapped, given.data() + swapped, given.size() - swapped);
}

}  // namespace hvcore::detail
