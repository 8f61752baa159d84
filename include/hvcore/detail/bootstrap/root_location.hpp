// Says where rank 0 of a network_group may be listening.
#pragma once

#include <string>
#include <vector>

namespace hvcore::detail::bootstrap {

/// Rank 0 runs on one of the hosts, and listens on the first of the ports that is free there. An
/// address that the user gives has one of each. Both are empty if the group has no address.
struct root_location {
  std::vector<std::string> hosts{};
  std::vector<int> ports{};

  /// Whether a first host such as "localhost" may be what the host of rank 0 calls itself, while
  /// other hosts know it by another name. Rank 0 then listens on all interfaces even so.
  bool may_span_hosts = false;
};

}  // namespace hvcore::detail::bootstrap
