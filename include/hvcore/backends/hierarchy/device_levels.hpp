#pragma once

#include <functional>

#include <hvcore/backends/hierarchy/layout.hpp>
#include <hvcore/spaces/device.hpp>

namespace hvcore::detail::hierarchy {

/// What a GPU backend that is the `Local` of a hierarchy builds its device on.
struct device_levels {
  const device_context& world;
  const device_context& inside;  ///< The ranks of this host.
  data_link& cross;              ///< All ranks, in one level.
  const host_layout& hosts;
  std::function<void()> check_peers;
};

}  // namespace hvcore::detail::hierarchy
