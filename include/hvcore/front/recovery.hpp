#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include <hvcore/backend.hpp>

namespace hvcore::detail {

/// Forms a communicator of the ranks that are left, by `connect(Backend, ranks)`.
///
/// Connecting can succeed on some ranks and fail on others, if one more is lost meanwhile. So the
/// ranks then vote on it, and either all keep the result or all try again.
template <shrinking_backend Backend, class Connect>
auto regroup_survivors(Backend& ended, const shrink_options& options, const watchdog& watch,
                       Connect connect) {
  constexpr int most_fruitless_tries = 3;
  vote_result present = ended.agree(true, options, watch);
  for (int fruitless = 0;;) {
    std::optional<decltype(connect(ended.regroup(watch), present.ranks))> formed;
    failure cause = make_failure(failure::category::backend, -1, {"another rank could not"});
    try {
      formed.emplace(connect(ended.regroup(watch), present.ranks));
    } catch (const error&) {
      cause = failure::current();
    }
    const std::size_t before = present.ranks.size();
    present = ended.agree(formed.has_value(), options, watch);
    if (present.unanimous && formed) {
      return std::move(*formed);
    }
    fruitless = present.ranks.size() == before ? fruitless + 1 : 0;
    if (fruitless == most_fruitless_tries) {
      raise<backend_error>({"the ranks that are left cannot connect: ", cause.what});
    }
  }
}

/// A process that replaces a lost rank. It has no vote, and waits for `welcome` instead.
class newcomer;

inline constexpr const char* welcome = "hvcore.welcome";

template <class Communicator>
void welcome_newcomers(Communicator& formed) {
  try {
    formed.barrier({.name = welcome});
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): its next call throws the same.
  }
}

}  // namespace hvcore::detail
