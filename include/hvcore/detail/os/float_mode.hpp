// Control of the processor's floating-point mode, so that all ranks compute the same bits.
#pragma once

#include <cstdint>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// While it exists, the calling thread rounds to nearest and keeps subnormal numbers. Any of the
/// application's threads may do a rank's arithmetic, and some may have flush-to-zero set. Ranks
/// would then get different results.
class standard_float_mode {
 public:
  standard_float_mode() {
    if ((previous_ & nonstandard_bits) != 0) {
      write(previous_ & ~nonstandard_bits);
    }
  }

  standard_float_mode(const standard_float_mode&) = delete;
  standard_float_mode& operator=(const standard_float_mode&) = delete;

  ~standard_float_mode() {
    if ((previous_ & nonstandard_bits) != 0) {
      write(previous_);
    }
  }

 private:
#if defined(__x86_64__)
  using word = std::uint32_t;
  // These are the bits of MXCSR for flush-to-zero, the rounding mode and denormals-are-zero.
  static constexpr word nonstandard_bits = 0xe040;

  static word read() {
    word mode = 0;
    asm volatile("stmxcsr %0" : "=m"(mode));
    return mode;
  }

  static void write(word mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
  using word = std::uint64_t;
  // These are the bits of FPCR for flush-to-zero and the rounding mode.
  static constexpr word nonstandard_bits = 0x1c0'0000;

  static word read() {
    word mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }

  static void write(word mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  using word = std::uint32_t;
  static constexpr word nonstandard_bits = 0;

  static word read() { return 0; }
  static void write(word /*mode*/) {}
#endif

  word previous_ = read();
};

}  // namespace hvcore::detail
