// What the kernels need to know of the processor that they run on.
#pragma once

#include <cstdint>

namespace hvcore::detail {

/// `portable` has vectors of 16 bytes: SSE2, NEON or VSX, whichever every processor of its kind
/// has.
enum class instruction_set : std::uint8_t { portable, avx2, avx512 };

inline instruction_set best_instruction_set() {
#if defined(__x86_64__)
  static const instruction_set best = [] {
    __builtin_cpu_init();  // In case this runs before the runtime's own initialiser.
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      return instruction_set::avx512;
    }
    // Every processor with AVX2 has F16C.
    return __builtin_cpu_supports("avx2") ? instruction_set::avx2 : instruction_set::portable;
  }();
  return best;
#else
  return instruction_set::portable;
#endif
}

/// Makers differ in how memory is best read and written. Only speed depends on the answer.
inline bool is_amd_processor() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace hvcore::detail
