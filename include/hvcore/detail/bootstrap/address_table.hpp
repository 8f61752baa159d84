// The result of the bootstrap between hosts: what the ranks need in order to connect to each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <hvcore/detail/os/ip_address.hpp>

namespace hvcore::detail::bootstrap {

struct address_table {
  /// This rank.
  int rank = 0;

  /// A random number that is the same on all ranks of the group, and differs between groups.
  std::uint64_t token = 0;

  /// The address of each rank's bootstrap_listener, in rank order.
  std::vector<ip_address> addresses{};

  [[nodiscard]] const ip_address& address_of(int member) const {
    return addresses[static_cast<std::size_t>(member)];
  }
};

}  // namespace hvcore::detail::bootstrap
