#pragma once

#include <cstdint>

namespace hvcore::detail {

/// Rounds to nearest and keeps subnormal numbers for a while. Any thread may do a rank's
/// arithmetic, and the application may have set flush-to-zero on some; ranks would then get
/// different bits.
class standard_float_mode {
 public:
  standard_float_mode() {
    if ((previous_ & unusual) != 0) {
      write(previous_ & ~unusual);
    }
  }

  standard_float_mode(const standard_float_mode&) = delete;
  standard_float_mode& operator=(const standard_float_mode&) = delete;

  ~standard_float_mode() {
    if ((previous_ & unusual) != 0) {
      write(previous_);
    }
  }

 private:
#if defined(__x86_64__)
  using word = std::uint32_t;
  static constexpr word unusual = 0xe040;  // MXCSR: flush to zero, rounding, denormals are zero.

  static word read() {
    word mode = 0;
    asm volatile("stmxcsr %0" : "=m"(mode));
    return mode;
  }

  static void write(word mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
  using word = std::uint64_t;
  static constexpr word unusual = 0x1c0'0000;  // FPCR: flush to zero, rounding.

  static word read() {
    word mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }

  static void write(word mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  using word = std::uint32_t;
  static constexpr word unusual = 0;

  static word read() { return 0; }
  static void write(word /*mode*/) {}
#endif

  word previous_ = read();
};

}  // namespace hvcore::detail
