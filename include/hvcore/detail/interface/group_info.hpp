// Describes the group that a communicator belongs to.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/config.hpp>

namespace hvcore::detail {

class device;
class trace_file;
class transport;

// libstdc++'s debug mode changes the layout of the structs below, which the compiled core shares
// with its callers. The tag changes the symbols of the functions that pass them, so a mix fails to
// link.
#if defined(_GLIBCXX_DEBUG)
struct [[gnu::abi_tag("core_must_have_GLIBCXX_DEBUG_too")]] group_origin;
struct [[gnu::abi_tag("core_must_have_GLIBCXX_DEBUG_too")]] group_info;
#endif

/// Says where a communicator comes from, if split(), subgroup() or shrink() made it.
struct group_origin {
  /// A communicator shares its ancestors' timeline. If this is null, the engine makes a new one.
  std::shared_ptr<trace_file> file{};
  /// These give each rank's number in the first ancestor and in the parent. Both are empty in a
  /// communicator that has no parent. A replacement has the root rank that spawn() gave it.
  std::vector<int> root_ranks{};
  std::vector<int> parent_ranks{};
  bool is_replacement = false;
  /// In a subgroup, this gives each rank's number in the world, which is the nearest ancestor that
  /// is not a subgroup. It is empty in the world.
  std::vector<int> world_ranks{};
  /// Unless this is zero, it takes the place of config::start_timeout while the ranks connect.
  seconds start_timeout{0};

  [[nodiscard]] int root_rank(int rank) const {
    const auto index = static_cast<std::size_t>(rank);
    return index < root_ranks.size() ? root_ranks[index] : rank;
  }
};

/// What a communicator knows of its group. None of it changes once the ranks have connected.
struct group_info {
  config settings;
  group_origin origin;
  topology place{};
  transport* backend = nullptr;  ///< The transport that was passed to connect().
  device* gpu = nullptr;         ///< Null if the backend has no GPU.
  bool is_newcomer = false;      ///< If so, `place` is only the one that the launcher expects.
};

}  // namespace hvcore::detail
