// Detects the features and the vendor of the processor, by which the CPU kernels choose their code.
#pragma once

#include <cstdint>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// The instruction sets for which the kernels are compiled. `portable` uses the 16-byte vectors
/// that every processor of the architecture has: SSE2, NEON or VSX.
enum class instruction_set : std::uint8_t { portable, avx2, avx512 };

/// Returns the widest instruction set that this processor supports.
inline instruction_set best_instruction_set() {
#if defined(__x86_64__)
  static const instruction_set best = [] {
    // A static initialiser may get here before the compiler's runtime has detected the features.
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      return instruction_set::avx512;
    }
    // F16C needs no test, because every processor with AVX2 has it.
    return __builtin_cpu_supports("avx2") ? instruction_set::avx2 : instruction_set::portable;
  }();
  return best;
#else
  return instruction_set::portable;
#endif
}

/// Whether the processor is made by AMD. The fastest way to read and write memory differs between
/// vendors. The answer affects speed only, never results.
inline bool is_amd_processor() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace hvcore::detail
