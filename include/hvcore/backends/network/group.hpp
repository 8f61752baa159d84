// Who the ranks of a job on many hosts are, and where they meet.
#pragma once

#include <algorithm>
#include <charconv>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/backends/launch.hpp>
#include <hvcore/limits.hpp>
#include <hvcore/platform/ip_address.hpp>
#include <hvcore/support/hash.hpp>

namespace hvcore {

/// Takes this rank's few bytes, and returns every rank's in rank order.
using allgather_function = std::function<std::vector<std::string>(const std::string&)>;

/// A group of several ranks meets in exactly one of three ways: `address`, `directory` or
/// `allgather`.
struct network_group {
  int rank = 0;
  int size = 1;

  /// Any text that is the same on all ranks, and not on those of another job. `allgather` needs
  /// none.
  std::string job{};

  /// "host:port", or "[IPv6 address]:port". Rank 0 must run on that host, and listens there.
  std::string address{};

  /// One that all hosts see. Rank 0 leaves its address in a file there until all have come.
  std::string directory{};

  /// Called once, by the communicator's constructor.
  allgather_function allgather{};

  /// The network interface or own address for the data. By default, the one that leads to rank 0.
  std::string interface = std::string(detail::variable("HVCORE_INTERFACE")
                                          .or_else("HOROVOD_GLOO_IFACE")
                                          .or_else("GLOO_SOCKET_IFNAME")
                                          .value());
};

namespace detail::network {

struct host_and_port {
  std::string host;
  int port = 0;
};

inline host_and_port parse_address(std::string_view given) {
  std::string_view rest = trim(given);
  rest.remove_prefix(rest.starts_with("tcp://") ? 6 : 0);
  const std::size_t colon = std::min(rest.rfind(':'), rest.size());
  std::string_view host = trim(rest.substr(0, colon));
  const std::string_view digits = trim(rest.substr(std::min(colon + 1, rest.size())));
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  host = has_brackets ? host.substr(1, host.size() - 2) : host;
  int port = 0;
  const char* const end = std::from_chars(digits.data(), digits.data() + digits.size(), port).ptr;
  if (host.empty() || (!has_brackets && host.find(':') != std::string_view::npos) ||
      end != digits.data() + digits.size() || port < 1 || port > 65535) {
    raise<usage_error>({"the address (HVCORE_ADDRESS) is ", in_quotes(given),
                        "; expected a host and a port from 1 to 65535, such as node1:29600 or "
                        "[fd00::1]:29600"});
  }
  return {std::string(host), port};
}

/// The first of a list such as "gpu[07-09,12]-ib,login1".
inline std::string first_slurm_host(std::string_view list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const std::string_view range = list.substr(at + 1);
    host += range.substr(0, range.find_first_of(",-]"));
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

/// Where the launcher has rank 0, or nothing.
inline std::string address_from_launcher(const launch& found) {
  std::string host(variable("MASTER_ADDR").value());
  if (host.empty() && variable("SLURM_STEP_ID").is_set()) {
    host = first_slurm_host(variable("SLURM_STEP_NODELIST").value());
  }
  if (host.empty()) {
    return {};
  }
  // MASTER_PORT itself is PyTorch's. The other choice lies below the ports that Linux hands out.
  const std::size_t master = variable("MASTER_PORT").as_count(0);
  const std::size_t beside_master = master == 65535 ? master - 1 : master + 1;
  const std::size_t port =
      master != 0 ? beside_master : 20000 + hasher().add(found.job).value() % 9000;
  const bool needs_brackets = host.find(':') != std::string::npos && !host.starts_with('[');
  return concat({needs_brackets ? "[" : "", host, needs_brackets ? "]:" : ":", port}).str();
}

inline network_group group_from_environment() {
  const launch found = launch_from_environment();
  check_job_is_named(found);
  network_group group{.rank = found.rank,
                      .size = found.size,
                      .job = found.job,
                      .address = std::string(variable("HVCORE_ADDRESS").value()),
                      .directory = std::string(variable("HVCORE_RENDEZVOUS_DIR").value())};
  if (group.address.empty() && group.directory.empty()) {
    group.address = address_from_launcher(found);
  }
  return group;
}

inline void check(const network_group& group) {
  if (group.size < 1 || group.size > max_gloo_ranks) {
    raise<usage_error>({"a group on Gloo has 1 to ", max_gloo_ranks, " ranks, not ", group.size});
  }
  if (group.rank < 0 || group.rank >= group.size) {
    raise<usage_error>({"rank ", group.rank, " is not in a group of ", group.size});
  }
  const int ways = (group.address.empty() ? 0 : 1) + (group.directory.empty() ? 0 : 1) +
                   (group.allgather ? 1 : 0);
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
    parse_address(group.address);
  }
}

/// The address of an interface that is named or numbered; with neither, of the first that leads
/// out of this host.
inline ip_address address_of_interface(std::string_view wanted) {
  const std::vector<network_interface> all = list_interfaces();
  const std::string_view first = trim(wanted.substr(0, wanted.find(',')));  // PyTorch takes a list.
  text choices;
  for (const network_interface& each : all) {
    if (first.empty() ? !each.address.is_loopback()
                      : each.name == first || each.address.host() == first) {
      return each.address;
    }
    choices.append({choices.empty() ? "" : ", ", each.name, " (", each.address.host(), ")"});
  }
  if (!first.empty() || all.empty()) {
    raise<usage_error>(
        {"the interface (HVCORE_INTERFACE) is ", in_quotes(wanted),
         ", but those that are up are: ", choices.empty() ? text("none") : concat({choices})});
  }
  return all.front().address;
}

}  // namespace detail::network
}  // namespace hvcore
