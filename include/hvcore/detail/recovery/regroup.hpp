// The loop behind shrink(). It alternates between the backend's survivor consensus and an attempt
// to connect the survivors, until all of them have a working communicator.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include <hvcore/backend.hpp>

namespace hvcore::detail {

/// Returns a communicator of the ranks that are left of `ended`. `connect(ranks)` calls
/// `ended.regroup()` and makes one, given the old numbers of those ranks.
///
/// If another rank is lost meanwhile, connecting can succeed on some ranks and fail on others. The
/// ranks therefore vote after each attempt, and either all keep the result or all try again. Throws
/// backend_error if several attempts in a row fail although no further rank was lost.
template <shrinking_backend Backend, class Connect>
auto regroup_survivors(Backend& ended, const shrink_options& options, const watchdog& watch,
                       Connect connect) {
  constexpr int max_unexplained_failures = 3;
  vote_result present = ended.agree(true, options, watch);
  for (int unexplained = 0;;) {
    std::optional<decltype(connect(present.ranks))> formed;
    failure cause = make_failure(failure::category::backend, -1, {"another rank could not"});
    try {
      formed.emplace(connect(present.ranks));
    } catch (const error&) {
      cause = failure::current();
    }
    const std::size_t before = present.ranks.size();
    present = ended.agree(formed.has_value(), options, watch);
    if (present.unanimous && formed) {
      return std::move(*formed);
    }
    unexplained = present.ranks.size() == before ? unexplained + 1 : 0;
    if (unexplained == max_unexplained_failures) {
      raise<backend_error>({"the ranks that are left cannot connect: ", cause.what});
    }
  }
}

/// Makes the first communicator of a process that replaces a lost rank. Such a process has no vote
/// in regroup_survivors(), and learns from engine_api::admit_replacements() that the vote passed.
class replacement_rank;

/// Admits newcomers by the same means, and lets ranks leave.
template <class Backend>
class resizer;

}  // namespace hvcore::detail
