// Finds out which ranks share a host, in the sense that they can share memory.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <vector>

#include <hvcore/detail/bootstrap/host_layout.hpp>
#include <hvcore/detail/os/local_socket.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail {

/// Returns the layout of a group, all of whose ranks must call this. `token` identifies the group,
/// and `allgather` must return the argument of every rank in rank order.
///
/// Host names would mislead, since containers may share one or differ in it regardless of where
/// they run. So this function tests what matters: whether two ranks can reach each other through
/// the kind of Unix socket that shared memory is passed over.
[[gnu::cold]] inline host_layout find_hosts(int rank, std::uint64_t token,
                                            function_ref<std::vector<int>(int)> allgather) {
  constexpr int nobody = -1;
  const auto socket_name = [&](int owner) {
    return concat({"hvcore/", ::geteuid(), "/host/", token, "/", owner});
  };
  // On each host, only one rank can bind the common name. That rank is the host's anchor, and also
  // listens under its own rank. Every other rank then finds the one anchor that it can connect to.
  const local_socket common = local_socket::listen(socket_name(nobody));
  const local_socket own = common ? local_socket::listen(socket_name(rank)) : local_socket();
  int anchor = rank;
  for (const int candidate : allgather(own ? rank : nobody)) {
    if (!own && anchor == rank && candidate != nobody) {
      const local_socket connection = local_socket::connect(socket_name(candidate));
      anchor = connection && connection.is_same_user() ? candidate : rank;
    }
  }
  return {rank, allgather(anchor)};
}

}  // namespace hvcore::detail
