// Who belongs to a subgroup.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hvcore/engine/collectives/context.hpp>
#include <hvcore/support/lean_vector.hpp>
#include <hvcore/support/sort.hpp>

namespace hvcore::detail {

/// The ranks that gave this rank's color, by key and then by rank; none for a negative color.
/// Collective.
[[gnu::cold]] inline std::vector<int> ranks_of_color(transfer_context& context, int color,
                                                     int key) {
  struct choice {
    int color;
    int key;
    int rank;
  };
  lean_vector<choice> all(context.ranks);
  context.allgather_evenly(bytes_of(choice{color, key, context.rank}),
                           reinterpret_cast<std::byte*>(all.data()));
  sort_by(all.data(), all.size(),
          [](const choice& each) { return static_cast<std::int64_t>(each.key) << 32 | each.rank; });
  std::vector<int> members;
  for (const choice& each : all) {
    if (color >= 0 && each.color == color) {
      members.push_back(each.rank);
    }
  }
  return members;
}

inline void sort_ranks(std::vector<int>& ranks) {
  sort_by(ranks.data(), ranks.size(), [](int rank) { return rank; });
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
  for (std::size_t i = 1; i < sorted.size(); ++i) {
    if (sorted[i] == sorted[i - 1]) {
      return concat({"rank ", sorted[i], " is listed twice"});
    }
  }
  return {};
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
