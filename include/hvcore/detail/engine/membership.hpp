// Works out the members of the groups that split() and subgroup() make.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <hvcore/detail/engine/collectives/context.hpp>
#include <hvcore/detail/support/hash.hpp>
#include <hvcore/detail/support/order.hpp>

namespace hvcore::detail {

/// All ranks call this together. It returns the ranks that gave this rank's color, ordered by key
/// and then by rank, or nothing for a negative color.
[[gnu::cold]] inline std::vector<int> ranks_of_color(transfer_context& context, int color,
                                                     int key) {
  std::vector<std::int64_t> colors(context.ranks);
  std::vector<std::int64_t> keys(context.ranks);
  context.allgather_evenly(bytes_of(std::int64_t{color}),
                           reinterpret_cast<std::byte*>(colors.data()));
  context.allgather_evenly(bytes_of(std::int64_t{key}), reinterpret_cast<std::byte*>(keys.data()));
  std::vector<int> members;
  for (const std::size_t rank : sorted_order(keys)) {
    if (color >= 0 && colors[rank] == color) {
      members.push_back(static_cast<int>(rank));
    }
  }
  return members;
}

[[gnu::cold]] inline std::vector<int> sorted_ranks(const std::vector<int>& ranks) {
  std::vector<std::int64_t> keys(ranks.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    keys[i] = ranks[i];
  }
  std::vector<int> sorted;
  for (const std::size_t position : sorted_order(keys)) {
    sorted.push_back(ranks[position]);
  }
  return sorted;
}

/// Returns why `sorted` cannot be a subgroup of `size` ranks, or an empty string if it can.
[[gnu::cold]] inline std::string validate_subgroup(std::span<const int> sorted, int size) {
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

/// Returns the properties of a subgroup call. The text of a long list is shortened, so the list's
/// digest is a property too.
[[gnu::cold]] inline std::string subgroup_details(std::span<const int> sorted) {
  hasher digest;
  for (const int rank : sorted) {
    digest.add(static_cast<std::uint64_t>(rank));
  }
  std::string details;
  write_property(details, "the list", concat({"(", rank_list(sorted), ")"}));
  write_property(details, "the digest of the list", concat({digest.value()}));
  return details;
}

}  // namespace hvcore::detail
