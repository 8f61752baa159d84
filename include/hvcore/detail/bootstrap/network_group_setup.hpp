// Obtains a valid network_group: reads one from the launcher's variables, or checks the user's.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/launcher_environment.hpp>
#include <hvcore/detail/bootstrap/network_address.hpp>
#include <hvcore/detail/bootstrap/network_group.hpp>
#include <hvcore/detail/bootstrap/root_location.hpp>
#include <hvcore/detail/bootstrap/slurm_node_list.hpp>
#include <hvcore/detail/support/hash.hpp>
#include <hvcore/limits.hpp>

namespace hvcore::detail::bootstrap {

/// Returns the hosts on which the launcher may have put rank 0, the likeliest first.
inline std::vector<std::string> hosts_from_launcher(const launch& found) {
  std::vector<std::string> hosts;
  if (const variable master("MASTER_ADDR"); master.is_set()) {
    hosts.emplace_back(without_brackets(master.value()));
  }
  // Several torchrun jobs in one allocation may differ only in MASTER_ADDR, so they must not look
  // for each other's rank 0.
  if (found.by == launcher::slurm || (hosts.empty() && variable("SLURM_STEP_ID").is_set())) {
    // A step that mpirun has started for its daemons leaves out the host of mpirun itself.
    const bool is_mpirun = found.by == launcher::open_mpi || found.by == launcher::pmi;
    const variable nodes = variable(is_mpirun ? "SLURM_JOB_NODELIST" : "SLURM_STEP_NODELIST")
                               .or_else("SLURM_STEP_NODELIST");
    for (std::string& host : slurm::node_list::expand(nodes.value(), max_gloo_ranks)) {
      hosts.push_back(std::move(host));
    }
  }
  return hosts;
}

/// Returns the ports on which rank 0 of `job` tries to listen. They lie below the ephemeral ports
/// of Linux, and below the ports from 29400 on that torchrun's users pick.
inline std::vector<int> ports_for_job(const std::string& job) {
  std::vector<int> ports(4);
  for (std::size_t index = 0; index < ports.size(); ++index) {
    ports[index] = 20000 + static_cast<int>(hasher(index).add(job).value() % 9000);
  }
  return ports;
}

/// Returns the group that the launcher describes, or a group of one if there is no launcher. If
/// the user has given no way to meet, this derives `root` from the launcher too.
inline network_group network_group_from_environment(root_location& root) {
  const launch found = launch_from_environment();
  check_job_is_named(found);
  network_group group{.rank = found.rank,
                      .size = found.size,
                      .job = found.job,
                      .address = std::string(variable("HVCORE_ADDRESS").value()),
                      .directory = std::string(variable("HVCORE_RENDEZVOUS_DIR").value())};
  if (group.size == 1 || !group.address.empty() || !group.directory.empty()) {
    return group;
  }
  // Hosts may spell MASTER_ADDR differently. The job's name does not need it here, because the
  // ranks meet at that address.
  if (const std::string part = job_name_part("MASTER_ADDR");
      !part.empty() && group.job.starts_with(part)) {
    group.job.replace(0, part.size(), "MASTER_ADDR ");
  }
  // Jobs that the user has given different ports stay apart, even if they have one HVCORE_JOB.
  group.job += job_name_part("MASTER_PORT");
  root = {.hosts = hosts_from_launcher(found),
          .ports = ports_for_job(group.job),
          .may_span_hosts = found.spans_hosts || found.hosts_variable == nullptr};
  return group;
}

/// Throws usage_error unless `group` describes a rank of a group that can form. If the group has an
/// address, this sets `root` to it. `library` names the backend in a message.
inline void check(const network_group& group, root_location& root, std::string_view library) {
  if (group.size < 1 || group.size > max_gloo_ranks) {
    raise<usage_error>(
        {"a group on ", library, " has 1 to ", max_gloo_ranks, " ranks, not ", group.size});
  }
  if (group.rank < 0 || group.rank >= group.size) {
    raise<usage_error>({"rank ", group.rank, " is not in a group of ", group.size});
  }
  const int ways = (group.address.empty() && root.hosts.empty() ? 0 : 1) +
                   (group.directory.empty() ? 0 : 1) + (group.allgather ? 1 : 0);
  if (group.size > 1 && ways != 1) {
    raise<usage_error>({group.size, " ranks need exactly one way to meet, and have ", ways,
                        ": give an address (HVCORE_ADDRESS), a shared directory "
                        "(HVCORE_RENDEZVOUS_DIR) or an allgather function"});
  }
  if (group.size > 1 && group.job.empty() && !group.allgather) {
    raise<usage_error>(
        {"a group of ", group.size, " ranks needs a job name, to know each other by"});
  }
  if (group.directory.starts_with("~/")) {
    raise<usage_error>({"the directory (HVCORE_RENDEZVOUS_DIR) is ", in_quotes(group.directory),
                        ", whose ~ no shell has expanded"});
  }
  if (!group.address.empty()) {
    const host_and_port given = parse_address(group.address);
    root = {.hosts = {given.host}, .ports = {given.port}};
  }
}

}  // namespace hvcore::detail::bootstrap
