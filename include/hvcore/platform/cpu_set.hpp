#pragma once

#include <sched.h>

namespace hvcore::detail {

/// A set of CPUs. Trivially copyable, and two sets unite by a bitwise or of their bytes.
class cpu_set {
 public:
  /// Where the calling thread may run.
  static cpu_set allowed() {
    cpu_set cpus;
    if (::sched_getaffinity(0, sizeof(cpus.bits_), &cpus.bits_) != 0) {
      // The machine has more CPUs than the set holds.
      for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        CPU_SET(cpu, &cpus.bits_);
      }
    }
    return cpus;
  }

  void unite(const cpu_set& other) { CPU_OR(&bits_, &bits_, &other.bits_); }
  [[nodiscard]] int count() const { return CPU_COUNT(&bits_); }

 private:
  cpu_set_t bits_{};
};

}  // namespace hvcore::detail
