// Tests the reading of limits from both versions of control groups, on imitations of their files.

#include <filesystem>
#include <fstream>
#include <string>

#include <hvcore/detail/os/memory.hpp>

#include "support/catch.hpp"
#include "support/expect.hpp"
#include "support/scratch_file.hpp"

namespace {

class imitated_groups {
 public:
  void put(const std::string& file, const std::string& text) const {
    const std::filesystem::path path = root_.path() / file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  [[nodiscard]] hvcore::detail::control_groups read() const {
    return hvcore::detail::control_groups(root_.path().string());
  }

 private:
  test::scratch_file root_{"control groups"};
};

}  // namespace

TEST_CASE("the tightest limit of a control group and its ancestors counts") {
  const imitated_groups files;
  CHECK(files.read().free_memory() == hvcore::detail::control_groups::unlimited);

  files.put("proc/self/cgroup", "0::/job/step\n");
  files.put("sys/fs/cgroup/job/step/memory.max", "max\n");
  files.put("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  CHECK(files.read().processor_quota() == hvcore::detail::control_groups::unlimited);

  files.put("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  files.put("sys/fs/cgroup/job/memory.max", "1000\n");
  files.put("sys/fs/cgroup/job/memory.swap.max", "0\n");
  files.put("sys/fs/cgroup/job/memory.current", "900\n");
  files.put("sys/fs/cgroup/job/memory.stat", "anon 870\ninactive_file 10\nactive_file 20\n");
  CHECK(files.read().processor_quota() == 2);
  CHECK(files.read().free_memory() == 130);
  CHECK_NOTHROW(check_fits_in_control_group(files.read(), 130));
  test::expect_error<hvcore::resource_error>(
      [&] { check_fits_in_control_group(files.read(), 131); }, {"control group"});
}

TEST_CASE("a container finds its control group of version 1 at the mount point") {
  const imitated_groups files;
  files.put("proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/\n");
  files.put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  files.put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  files.put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  CHECK(files.read().processor_quota() == hvcore::detail::control_groups::unlimited);
  CHECK(files.read().free_memory() == hvcore::detail::control_groups::unlimited);

  files.put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  files.put("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  files.put("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "1000\n");
  files.put("sys/fs/cgroup/memory/memory.usage_in_bytes", "400\n");
  CHECK(files.read().processor_quota() == 0);
  CHECK(files.read().free_memory() == 600);
}
