// Turns a failure on some ranks into the same exception on all of them. Without that, the ranks
// that succeeded would go on to the next collective and wait there for those that did not.
#pragma once

#include <string>

#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/transport/gathered_records.hpp>
#include <hvcore/error.hpp>

namespace hvcore::detail {

/// Throws an `Error` with the first of `problems` that is not empty, if there is one. `problems`
/// holds a string from each rank, in rank order, so every rank throws the same.
template <class Error, class Strings>
void raise_first_problem(const Strings& problems) {
  for (decltype(problems.size()) rank = 0; rank < problems.size(); ++rank) {
    if (!problems[rank].empty()) {
      raise<Error>({problems[rank]});
    }
  }
}

/// Runs `attempt` on all ranks of `host`, which must work on host memory. If it throws a `Caught`
/// on any rank, all ranks throw an `Error` that repeats the message of the lowest such rank, and
/// names the rank on which the error arose.
/// Other exceptions propagate on their own rank only. No rank returns before every rank has
/// finished its attempt.
template <class Error, class Caught = Error>
[[gnu::cold]] void all_or_none(collective_ops& host, function_ref<void()> attempt) {
  std::string own;
  try {
    attempt();
  } catch (const relayed_resource_error& problem) {
    own = concat({problem.what()});
  } catch (const Caught& problem) {
    own = concat({"rank ", host.place().rank, ": ", problem.what()});
  }
  raise_first_problem<Error>(gathered_records(host, own));
}

}  // namespace hvcore::detail
