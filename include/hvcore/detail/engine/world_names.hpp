// Translates the ranks of a subgroup into those of the world, for errors and reports.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <hvcore/detail/interface/group_info.hpp>
#include <hvcore/detail/support/text.hpp>

namespace hvcore::detail {

/// Returns a text such as "ranks 0-1". In a subgroup it is "ranks 0-1 (world ranks 2, 6)".
[[gnu::cold]] inline std::string name_ranks(const group_origin& origin,
                                            std::span<const int> ranks) {
  if (origin.world_ranks.empty()) {
    return rank_list(ranks);
  }
  std::vector<int> in_world;
  for (const int rank : ranks) {
    in_world.push_back(origin.world_ranks[static_cast<std::size_t>(rank)]);
  }
  return concat({rank_list(ranks), " (world ", rank_list(in_world), ")"});
}

/// Returns what to append to a message about a subgroup, or nothing for the world. It identifies
/// the subgroup by its members, which also lets the reader translate any rank in the message.
[[gnu::cold]] inline std::string subgroup_note(const group_origin& origin) {
  if (origin.world_ranks.empty()) {
    return {};
  }
  return concat({" [in the subgroup of world ", rank_list(origin.world_ranks), "]"});
}

}  // namespace hvcore::detail
