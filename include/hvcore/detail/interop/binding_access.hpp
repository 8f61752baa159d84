// What the C interface and the Python package need of a communicator, beyond its public calls.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <hvcore/communicator.hpp>

namespace hvcore::detail {

struct binding_access {
  template <class Backend>
  static std::shared_ptr<engine> engine_of(const communicator<Backend>& comm) {
    return comm.engine_;
  }

  /// Connects a subgroup that no communicator has split off. Its errors and reports also name each
  /// rank by its entry in `world_ranks`. It writes no timeline.
  template <class Backend>
  static communicator<Backend> connect_subgroup(Backend chosen, const config& settings,
                                                std::vector<int> world_ranks) {
    return {std::move(chosen), settings, group_origin{.world_ranks = std::move(world_ranks)}};
  }
};

}  // namespace hvcore::detail
