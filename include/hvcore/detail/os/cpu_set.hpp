// CPU affinity, from which a backend learns whether its host has more ranks than cores.
#pragma once

#include <sched.h>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// A set of CPUs. Ranks can exchange it as bytes, since it is trivially copyable.
class cpu_set {
 public:
  /// Returns the CPUs on which the calling thread may run.
  static cpu_set allowed() {
    cpu_set cpus;
    if (::sched_getaffinity(0, sizeof(cpus.bits_), &cpus.bits_) != 0) {
      // The call fails if the machine has more CPUs than the set holds, so assume all of them.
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
