// Fuzzes the environment: settings, launchers, addresses and Slurm's lists of nodes.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include <hvcore/backends/any.hpp>
#include <hvcore/detail/bootstrap/job_secret.hpp>
#include <hvcore/detail/bootstrap/network_group_setup.hpp>
#include <hvcore/detail/bootstrap/shm_group_setup.hpp>
#include <hvcore/detail/settings/setting.hpp>

#include "fuzz/input.hpp"
#include "support/expect.hpp"

namespace fuzz {

inline std::vector<const char*> variable_names() {
  using namespace hvcore::detail;
  std::vector<const char*> names{"HVCORE_BACKEND", "HVCORE_SECRET",       "HOROVOD_CONTROLLER",
                                 "SLURM_NTASKS",   "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST",
                                 "SLURM_PTY_PORT", "SLURM_TASK_PID",      "PMI_FD"};
  for (const launcher_variables& row : known_launchers) {
    names.insert(names.end(), {row.rank, row.size, row.marker, row.local_size, row.host_count});
    names.insert(names.end(), row.job.begin(), row.job.end());
  }
  for (const sign_of_peers& sign : signs_of_peers) {
    names.push_back(sign.name);
  }
  for (const setting& row : all_settings()) {
    names.push_back(row.variables.own);
  }
  std::erase(names, nullptr);
  return names;
}

// NOLINTBEGIN(concurrency-mt-unsafe): this target has one thread.
inline void variables(input& data) {
  using namespace hvcore::detail;
  static const std::vector<const char*> names = variable_names();
  // setenv() never frees a value, so the entries are kept here.
  std::vector<std::string> entries(8);
  std::string last_value;
  for (std::string& entry : entries) {
    const char* const name = names[data.ConsumeIntegralInRange<std::size_t>(0, names.size() - 1)];
    const std::string value = data.ConsumeRandomLengthString();
    last_value = value.empty() ? last_value : value;
    entry = name + ("=" + value);
    ::putenv(entry.data());
  }
  allow_errors([] { check(hvcore::config()); });
  allow_errors([] { check(group_from_environment()); });
  allow_errors([] { return hvcore::any_backend(); });
  allow_errors([] { return bootstrap::job_secret(); });
  allow_errors([] {
    bootstrap::root_location root;
    const hvcore::network_group group = bootstrap::network_group_from_environment(root);
    bootstrap::check(group, root, "Gloo");
    test::expect(group.rank >= 0 && group.rank < group.size);
  });
  allow_errors([&] { test::expect(slurm::node_list::expand(last_value, 50).size() <= 50); });
  allow_errors([&] { test::expect(bootstrap::parse_address(last_value).port > 0); });
  for (const std::string& entry : entries) {
    ::unsetenv(entry.substr(0, entry.find('=')).c_str());
  }
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace fuzz
