// Reads the limits that Linux's control groups put on this process, as containers and Slurm do.
#pragma once

#include <sys/sysinfo.h>

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <hvcore/detail/os/file.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail {

/// Understands both versions of control groups. A limit that cannot be read counts as absent.
class control_groups {
 public:
  static constexpr std::size_t unlimited = SIZE_MAX;

  /// Tests pass a directory that stands in for the root of the file system.
  [[gnu::cold]] explicit control_groups(std::string_view root = "")
      : root_(concat({root})), membership_(read_small_file(concat({root, "/proc/self/cgroup"}))) {}

  /// Returns how many whole processors the quota of processor time is worth.
  [[nodiscard, gnu::cold]] std::size_t processor_quota() const {
    return least_over_ancestors("cpu", [](const std::string& group, bool is_v2) {
      const std::string limit = read(group, is_v2 ? "cpu.max" : "cpu.cfs_quota_us");
      const std::size_t quota = number_in(limit, "");
      const std::size_t period =
          is_v2 ? number_in(limit, " ") : number_in(read(group, "cpu.cfs_period_us"), "");
      return quota == unlimited || period == unlimited || period == 0 ? unlimited : quota / period;
    });
  }

  /// Returns how many more bytes this process can take before the kernel kills one in its group.
  /// Cached files do not count as used, since the kernel would drop them first.
  [[nodiscard, gnu::cold]] std::size_t free_memory() const {
    return least_over_ancestors("memory", [](const std::string& group, bool is_v2) {
      const std::size_t limit =
          number_in(read(group, is_v2 ? "memory.max" : "memory.limit_in_bytes"), "");
      if (limit >= std::size_t{1} << 62) {  // Version 1 writes a huge number for no limit.
        return unlimited;
      }
      const std::string statistics = read(group, "memory.stat");
      const std::size_t room =
          limit + usable_swap(group, is_v2) + number_in(statistics, "\nslab_reclaimable ", 0) +
          number_in(statistics, is_v2 ? "\nactive_file " : "\ntotal_active_file ", 0) +
          number_in(statistics, is_v2 ? "\ninactive_file " : "\ntotal_inactive_file ", 0);
      const std::size_t used =
          number_in(read(group, is_v2 ? "memory.current" : "memory.usage_in_bytes"), "", 0);
      return room > used ? room - used : 0;
    });
  }

 private:
  [[gnu::cold, gnu::noinline]] static std::string read(const std::string& group, const char* file) {
    return read_small_file(concat({group, "/", file}));
  }

  /// Returns the number that follows the first `label`, or `fallback` if there is none.
  [[gnu::cold]] static std::size_t number_in(std::string_view text, std::string_view label,
                                             std::size_t fallback = unlimited) {
    if (const std::size_t at = text.find(label); at != std::string_view::npos) {
      std::from_chars(text.data() + at + label.size(), text.data() + text.size(), fallback);
    }
    return fallback;
  }

  /// Returns the machine's free swap space, unless the group may not swap.
  [[gnu::cold]] static std::size_t usable_swap(const std::string& group, bool is_v2) {
    const bool is_forbidden =
        is_v2 ? read(group, "memory.swap.max") == "0\n"
              : read(group, "memory.memsw.limit_in_bytes") == read(group, "memory.limit_in_bytes");
    struct sysinfo machine{};
    return is_forbidden || ::sysinfo(&machine) != 0 ? 0 : machine.freeswap * machine.mem_unit;
  }

  /// Returns the least `limit_of(directory, is version 2)` of this process's group and all above
  /// it. A container may see its own group at the mount point, where the walk always ends.
  [[nodiscard, gnu::cold]] std::size_t least_over_ancestors(
      std::string_view controller,
      function_ref<std::size_t(const std::string&, bool)> limit_of) const {
    // A line is "4:memory:/path" or "3:cpu,cpuacct:/path" in version 1, and "0::/path" in
    // version 2.
    std::size_t line = membership_.find(concat({":", controller, ":"}));
    line = line != npos ? line : membership_.find(concat({":", controller, ","}));
    line = line != npos ? line : membership_.find(concat({",", controller, ":"}));
    const bool is_v2 = line == npos;
    const std::size_t start = membership_.find(":/", is_v2 ? membership_.find("0::") : line);
    if (start == npos) {
      return unlimited;
    }
    std::string_view path = std::string_view(membership_).substr(start + 1);
    path = path.substr(0, path.find('\n'));
    std::size_t least = unlimited;
    while (true) {
      const std::size_t limit =
          limit_of(concat({root_, "/sys/fs/cgroup/", is_v2 ? "" : controller, path}), is_v2);
      least = limit < least ? limit : least;
      if (path.size() <= 1) {
        return least;
      }
      path = path.substr(0, path.rfind('/'));
    }
  }

  static constexpr std::size_t npos = std::string_view::npos;

  std::string root_;
  std::string membership_;
};

}  // namespace hvcore::detail
