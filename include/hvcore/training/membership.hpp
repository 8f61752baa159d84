// Lets a running job admit ranks, and lets ranks leave it. run_elastic() uses this, and so can a
// program with an elastic loop of its own. See docs/growth.md.
#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/training/membership_core.hpp>
#include <hvcore/detail/training/resizer.hpp>

namespace hvcore {

/// One process's part in the resizes of its job. A resize is an admission of newcomers, or a
/// departure of ranks on request. Keep one object for the whole run, and use it from one thread at
/// a time. The class is move-only.
class membership {
 public:
  /// Reads the variables that docs/growth.md lists, and throws usage_error if they are malformed or
  /// incomplete. It does not communicate.
  ///
  /// `model` describes the state in lines of text, such as "weights: 4000 bytes". The job refuses a
  /// newcomer whose text differs. If `should_leave` returns true, this rank leaves the job.
  explicit membership(std::string model, int min_size = 1, std::function<bool()> should_leave = {})
      : core_(std::move(model), min_size, std::move(should_leave)) {}

  /// Whether HVCORE_GROWTH is on. If not, check() and settle() do not communicate.
  [[nodiscard]] bool can_resize() const { return core_.can_resize(); }

  /// Returns the larger of the constructor's `min_size` and HVCORE_MIN_SIZE. If the job cannot
  /// resize, the caller has to enforce it.
  [[nodiscard]] int min_size() const { return core_.min_size(); }

  /// Returns HVCORE_MAX_RESETS, or the largest int. The caller has to enforce it.
  [[nodiscard]] int max_resets() const { return core_.max_resets(); }

  /// Waits until the job admits this newcomer, and replaces `comm` by a communicator of the whole
  /// job. While it waits for the job it calls `poll`, which may throw.
  ///
  /// In each attempt at admission it calls `load` with the state that rank 0 has given to resize().
  /// `load` must not communicate. If it throws, or takes longer than HVCORE_ADMISSION_TIMEOUT, the
  /// job goes on without this process.
  ///
  /// Throws left_job if the job finishes first or this process is asked to leave, mismatch_error if
  /// the job refuses it, timeout_error if it finds no job, and backend_error if several admissions
  /// fail. Throws usage_error unless `comm.is_newcomer()`.
  template <class Backend>
  void enter(communicator<Backend>& comm, const std::function<void(std::string)>& load,
             const std::function<void()>& poll = {}) {
    if (!comm.is_newcomer()) {
      detail::raise<usage_error>({"only a newcomer can enter a job; see is_newcomer()"});
    }
    attach(comm);
    if constexpr (detail::resizable_backend<Backend>) {
      detail::resizer(comm, core_).enter(load, poll);
    }
  }

  /// Every rank calls this whenever the ranks have synced their state, and before it trains. It
  /// returns true on all ranks if they must call resize() first.
  ///
  /// While the job has fewer than min_size() ranks, it waits for newcomers and calls `poll`. After
  /// HVCORE_ELASTIC_TIMEOUT it throws resource_error on all ranks. All throw mismatch_error if
  /// they differ in min_size() or max_resets().
  template <class Backend>
  [[nodiscard]] bool settle(communicator<Backend>& comm, const std::function<void()>& poll = {}) {
    if (can_resize()) {
      attach(comm);
    }
    core_.report({"member ", comm.rank(), " ", comm.size()});
    for (const auto start = std::chrono::steady_clock::now(); can_resize();) {
      const seconds waited = std::chrono::steady_clock::now() - start;
      const news found = gather_news(comm, core_.is_overdue(waited));
      if (found.needs_resize || comm.size() >= min_size()) {
        return found.needs_resize;
      }
      if (found.is_overdue) {
        detail::raise<resource_error>({"the job has ", comm.size(), " ranks and needs ", min_size(),
                                       ", and no newcomer has come within HVCORE_ELASTIC_TIMEOUT"});
      }
      if (poll) {
        poll();
      }
      detail::membership_core::pause();
    }
    return false;
  }

  /// Every rank calls this at each commit after the first settle(). It makes one small allreduce,
  /// and returns true on all ranks if they should call resize().
  template <class Backend>
  [[nodiscard]] bool check(communicator<Backend>& comm) {
    return can_resize() && gather_news(comm, false).needs_resize;
  }

  /// Lets the ranks leave that want to. If there are none, it admits newcomers, but no more than
  /// the job has ranks. It replaces `comm`, in which the old ranks keep their order. If an
  /// admission fails, the job goes on without its newcomers. Every rank must call it, with no
  /// request pending.
  ///
  /// Rank 0 calls `state` if there are newcomers. The bytes must stay valid until this returns.
  ///
  /// Throws left_job on a rank that leaves. After a peer_error or a timeout_error, the caller can
  /// shrink `comm`. A rank that the others have gone on without gets a backend_error.
  template <class Backend>
  void resize(communicator<Backend>& comm, const std::function<std::string_view()>& state,
              const shrink_options& options = {}) {
    if (!can_resize()) {
      detail::raise<usage_error>({"a job can resize only if HVCORE_GROWTH is set"});
    }
    attach(comm);
    if constexpr (detail::resizable_backend<Backend>) {
      detail::resizer(comm, core_).resize(state, options);
    }
  }

  /// Every rank calls this once all have finished training. Newcomers that are still waiting then
  /// throw left_job. It does not block.
  void finish() { core_.finish(); }

 private:
  struct news {
    bool needs_resize;
    bool is_overdue;
  };

  template <class Backend>
  void attach(const communicator<Backend>& comm) {
    core_.attach(detail::resizable_group_of(comm), comm.settings());
  }

  /// Returns the same on all ranks. The last rank of a job cannot leave it.
  template <class Backend>
  news gather_news(communicator<Backend>& comm, bool is_overdue) {
    const bool has_newcomer = comm.rank() == 0 && core_.look_for_newcomers();
    const bool is_leaving = comm.size() > 1 && core_.wants_to_leave();
    // The maximum of a negated number gives its minimum.
    std::array<int, 6> maxima{has_newcomer || is_leaving ? 1 : 0,
                              is_overdue ? 1 : 0,
                              min_size(),
                              -min_size(),
                              max_resets(),
                              -max_resets()};
    comm.allreduce(tensor_view(maxima), {.name = "hvcore.resize.news", .op = reduce_op::max});
    check_agreement("the minimum size (HVCORE_MIN_SIZE)", -maxima[3], maxima[2]);
    check_agreement("HVCORE_MAX_RESETS", -maxima[5], maxima[4]);
    return {maxima[0] != 0, maxima[1] != 0};
  }

  /// Ranks with different limits would not agree on whether to train, to wait or to give up.
  static void check_agreement(std::string_view limit, int least, int most) {
    if (least != most) {
      detail::raise<mismatch_error>({limit, " is ", least, " on one rank and ", most,
                                     " on another; it must be the same on all"});
    }
  }

  detail::membership_core core_;
};

}  // namespace hvcore
