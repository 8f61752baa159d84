#pragma once

#include <atomic>
#include <string_view>

#include <hvcore/error.hpp>
#include <hvcore/platform/clock.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail {

/// Why a communicator ends, as this rank's calls and the other ranks are told. The engine's mutex
/// guards it, but for has_begun() and is_recent().
class ending {
 public:
  explicit ending(int rank) : rank_(rank) {}

  [[nodiscard]] bool has_begun() const { return has_begun_.load(std::memory_order_acquire); }
  [[nodiscard]] bool is_recent() const { return clock::now() - began_at_ < parting_grace; }

  /// What every call throws from now on.
  [[nodiscard]] const failure& cause() const { return cause_; }

  /// What the other ranks will, or null if this one simply leaves.
  [[nodiscard]] const failure* notice() const { return notice_.what.empty() ? nullptr : &notice_; }

  /// Whether it ends by request and not by failure.
  [[nodiscard]] bool is_orderly() const { return is_orderly_; }

  /// Whether work that is queued on a GPU is still worth waiting for.
  [[nodiscard]] bool has_time() const { return is_orderly_ && (!is_urgent_ || is_recent()); }

  /// Queued work gets only a moment.
  void make_urgent() { is_urgent_ = true; }

  /// `refusal` is one that the others may not have heard of, or empty.
  [[gnu::cold]] void by_request(std::string_view reason, std::string_view refusal) {
    cause_ = make_failure(failure::category::usage, -1,
                          {"the communicator was shut down", reason.empty() ? "" : ": ", reason});
    if (!refusal.empty()) {
      blame_this_rank("left after it had refused ", refusal);
    } else if (!reason.empty()) {
      blame_this_rank("left: ", reason);
    }
    is_orderly_ = true;
    begin();
  }

  /// For the exception being handled. It may follow by_request(), if leaving itself fails.
  [[gnu::cold]] void by_failure() {
    cause_ = failure::current();
    notice_ = notice_of_failure(rank_);
    is_orderly_ = false;
    begin();
  }

 private:
  [[gnu::cold, gnu::noinline]] void blame_this_rank(const char* deed, std::string_view detail) {
    notice_ = make_failure(failure::category::peer, rank_, {"rank ", rank_, " ", deed, detail});
  }

  void begin() {
    if (!has_begun()) {
      began_at_ = clock::now();
      has_begun_.store(true, std::memory_order_release);
    }
  }

  int rank_;
  std::atomic<bool> has_begun_ = false;
  clock::time_point began_at_{};
  failure cause_;
  failure notice_;
  bool is_orderly_ = false;
  bool is_urgent_ = false;
};

}  // namespace hvcore::detail
