// Finds out whether the ranks of a network backend have a processor each.
#pragma once

#include <unistd.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include <hvcore/detail/os/cpu_set.hpp>
#include <hvcore/detail/os/file.hpp>
#include <hvcore/detail/support/hash.hpp>

namespace hvcore::detail::bootstrap {

/// Where a rank may run. Ranks can exchange it as bytes.
struct cpu_placement {
  std::uint64_t machine = 0;  ///< Equal for ranks under one kernel, even in different containers.
  cpu_set cpus;

  static cpu_placement of_this_thread() {
    const std::string boot = read_small_file("/proc/sys/kernel/random/boot_id");
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    return {hasher(0).add(boot.empty() ? std::string(host.data()) : boot).value(),
            cpu_set::allowed()};
  }

  /// Returns whether this machine has more of the `ranks` than processors for them.
  [[nodiscard]] bool is_crowded_by(std::span<const cpu_placement> ranks) const {
    cpu_set usable;
    int count = 0;
    for (const cpu_placement& rank : ranks) {
      if (rank.machine == machine) {
        usable.unite(rank.cpus);
        ++count;
      }
    }
    return usable.count() < count;
  }
};

}  // namespace hvcore::detail::bootstrap
