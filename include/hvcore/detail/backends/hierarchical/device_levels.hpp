// What a hierarchy passes to a GPU backend that serves as its intra-host level.
#pragma once

#include <functional>

#include <hvcore/detail/transport/device.hpp>

namespace hvcore::detail {

class host_layout;

namespace hierarchical {

/// The connected levels of a hierarchy on host memory, from which a GPU backend builds the same
/// levels on GPU memory.
struct device_levels {
  const device_context& world;  ///< All ranks, through the whole hierarchy.
  device_context intra_host;    ///< The ranks of this host.
  collective_ops& cross;        ///< All ranks, through the `Cross` backend alone.
  const host_layout& hosts;
  std::function<void()> check_peers;  ///< Asks the failure detectors of both levels.
};

}  // namespace hierarchical
}  // namespace hvcore::detail
