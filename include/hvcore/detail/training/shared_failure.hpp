// Spreads an error of some ranks to all ranks of several communicators.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/error.hpp>

namespace hvcore::detail {

/// Holds back the first usage_error or mismatch_error of a collective function, so that this rank
/// can tell the others, which would otherwise wait for it.
class shared_failure {
 public:
  /// Returns the string of each rank of some communicator, given this rank's.
  using allgather = function_ref<std::vector<std::string>(std::string)>;

  /// `function` names the collective function in the errors of the other ranks.
  explicit shared_failure(const char* function) : function_(function) {}

  /// Runs `work`, unless this rank knows of a failure.
  void attempt(function_ref<void()> work) {
    if (known_) {
      return;
    }
    try {
      work();
    } catch (const usage_error&) {
      known_ = failure::current();
    } catch (const mismatch_error&) {
      known_ = failure::current();
    }
  }

  /// It is collective. If any rank of the communicator knows of a failure, all do afterwards. For
  /// those that learn of it here, it is a mismatch_error that calls the communicator `group_name`.
  void share(allgather gather, std::string_view group_name) {
    const std::vector<std::string> reasons = gather(known_ ? known_->what : "");
    for (std::size_t rank = 0; rank < reasons.size() && !known_; ++rank) {
      if (!reasons[rank].empty()) {
        known_ = make_failure(
            failure::category::mismatch, -1,
            {function_, " failed on rank ", rank, " of ", group_name, ": ", reasons[rank]});
      }
    }
  }

  void raise_if_known() const {
    if (known_) {
      known_->raise();
    }
  }

 private:
  const char* function_;
  std::optional<failure> known_;
};

}  // namespace hvcore::detail
