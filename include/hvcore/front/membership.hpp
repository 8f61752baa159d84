// Who belongs to a subgroup.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/engine/collectives/context.hpp>

namespace hvcore::detail {

/// The ranks that gave this rank's color, by key and then by rank; none for a negative color.
/// Collective.
[[gnu::cold]] inline std::vector<int> ranks_of_color(transfer_context& context, int color,
                                                     int key) {
  const std::array<int, 2> own{color, key};
  std::vector<std::array<int, 2>> all(context.ranks);
  context.allgather_evenly(bytes_of(own), reinterpret_cast<std::byte*>(all.data()));
  std::vector<int> members;
  for (std::size_t rank = 0; rank < all.size() && color >= 0; ++rank) {
    if (all[rank][0] == color) {
      members.push_back(static_cast<int>(rank));
    }
  }
  const auto order_of = [&](int rank) {
    return std::pair(all[static_cast<std::size_t>(rank)][1], rank);
  };
  std::sort(members.begin(), members.end(),
            [&](int a, int b) { return order_of(a) < order_of(b); });
  return members;
}

/// Why `sorted` is not a subgroup of `size` ranks, or nothing.
[[gnu::cold]] inline text subgroup_objection(std::span<const int> sorted, int size) {
  if (sorted.empty()) {
    return "the list of ranks is empty";
  }
  if (sorted.front() < 0 || sorted.back() >= size) {
    return concat({"rank ", sorted.front() < 0 ? sorted.front() : sorted.back(),
                  " is listed but the ranks are 0 to ", size - 1});
  }
  const auto twice = std::adjacent_find(sorted.begin(), sorted.end());
  return twice != sorted.end() ? concat({"rank ", *twice, " is listed twice"}) : "";
}

/// The properties of a subgroup call. The text of a long list is cut, so its digest is there too.
[[gnu::cold]] inline text subgroup_details(std::span<const int> sorted) {
  hasher digest;
  for (const int rank : sorted) {
    digest.add(static_cast<std::uint64_t>(rank));
  }
  text details;
  write_property(details, "the list", concat({"(", rank_list(sorted), ")"}));
  write_property(details, "the digest of the list", concat({digest.value()}));
  return details;
}

}  // namespace hvcore::detail
