// Describes a group of ranks on any number of hosts. Users get this type through
// <hvcore/backends/gloo.hpp>, ucx.hpp or oneccl.hpp.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <hvcore/detail/support/environment.hpp>
#include <hvcore/limits.hpp>

namespace hvcore {

/// An allgather that the application provides for the bootstrap. It takes a short string from this
/// rank, and must return the strings of all ranks in rank order.
using allgather_function = std::function<std::vector<std::string>(const std::string&)>;

/// Identifies one rank of a group, and says how the ranks find rank 0 for their rendezvous. A group
/// of several ranks must set exactly one of `address`, `directory` and `allgather`.
struct network_group {
  /// This rank, from 0 to `size - 1`.
  int rank = 0;

  /// The number of ranks, from 1 to max_gloo_ranks.
  int size = 1;

  /// Any text that is the same on all ranks of this job, and different in other jobs. It is not
  /// needed with `allgather`.
  std::string job{};

  /// "host:port" or "[IPv6 address]:port". Rank 0 must run on that host, and listens on that port.
  std::string address{};

  /// A directory that all hosts can see. Rank 0 keeps its address in a file there until all ranks
  /// have connected.
  std::string directory{};

  /// Passes rank 0's address to the others. The communicator's constructor calls it once.
  allgather_function allgather{};

  /// The name or the address of the network interface that carries the data. If it is empty, each
  /// rank uses the interface through which it reaches rank 0.
  std::string interface = std::string(detail::variable("HVCORE_INTERFACE")
                                          .or_else("HOROVOD_GLOO_IFACE")
                                          .or_else("GLOO_SOCKET_IFNAME")
                                          .value());
};

}  // namespace hvcore
