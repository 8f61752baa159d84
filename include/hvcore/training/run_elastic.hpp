// The loop of an elastic job: it runs the training function, and after the loss of a rank it
// shrinks the communicator, restores the last commit and runs the function again. It also
// admits newcomers and lets ranks leave, at a commit.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <functional>
#include <iterator>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/support/record.hpp>
#include <hvcore/training/elastic_state.hpp>
#include <hvcore/training/membership.hpp>

namespace hvcore {

/// Describes a reset to `elastic_options::on_resize`. A reset is a recovery from lost ranks, an
/// admission of newcomers, or a departure on request.
struct resize_event {
  /// The number of ranks before the reset.
  int previous_size = 0;

  /// The number of ranks after the reset, including replacements and newcomers.
  int size = 0;

  /// The number of resets that the job has been through, including this one.
  int resets = 0;

  /// The message of the error that led to this reset, or a phrase that says that there was none.
  std::string cause{};
};

/// The options of run_elastic(). They should be equal on all ranks.
struct elastic_options {
  /// The job fails if it has fewer ranks than this, at its start or after a loss. If
  /// HVCORE_GROWTH is set, it first waits for newcomers. HVCORE_MIN_SIZE can raise the number.
  int min_size = 1;

  /// The most times that the job recovers. The next loss makes it fail. Admissions and departures
  /// do not count. HVCORE_MAX_RESETS can lower the number.
  int max_resets = std::numeric_limits<int>::max();

  /// A function that is called after each reset, once the state has been restored. Every rank calls
  /// it, including replacements and newcomers.
  std::function<void(const resize_event&)> on_resize{};

  /// The options with which the communicator is shrunk.
  shrink_options shrink{};

  /// A function that is called at each commit. Once it returns true, this rank leaves the job, and
  /// run_elastic() throws left_job. It needs HVCORE_GROWTH, and may differ between ranks.
  std::function<bool()> should_leave{};
};

namespace detail {

/// Leaves the training function at a commit. It is no std::exception, so that the function's own
/// handlers let it pass.
struct __attribute__((visibility("default"))) resize_interrupt {};

/// The part of run_elastic() that does not depend on the training function's type.
template <class Backend>
class elastic_run {
 public:
  elastic_run(communicator<Backend>& comm, elastic_state& state, const elastic_options& options)
      : comm_(comm),
        state_(state),
        options_(options),
        members_(concat({"max_resets: ", options.max_resets, "\n", state.describe()}),
                 options.min_size, options.should_leave),
        event_{.size = comm.size()} {
    if (is_too_small()) {
      raise<usage_error>(
          {"the job has ", comm.size(), " ranks, and min_size is ", members_.min_size()});
    }
    state.after_commit_ = [this] { interrupt_if(members_.check(comm_)); };
    if constexpr (device_backend<Backend>) {
      // An aborted collective releases its stream and leaves rubbish, which must not be committed.
      // The barrier is passed only if no rank has had to abort one.
      if (comm.can_shrink()) {
        state.confirm_results_ = [&comm] {
          comm.synchronize();
          comm.barrier({.name = "hvcore.elastic.commit"});
        };
      }
    }
  }

  elastic_run(const elastic_run&) = delete;
  elastic_run& operator=(const elastic_run&) = delete;

  ~elastic_run() {
    state_.confirm_results_ = nullptr;
    state_.after_commit_ = nullptr;
  }

  void run(function_ref<void()> train) {
    if (comm_.is_newcomer()) {
      members_.enter(comm_, [&](std::string bytes) {
        state_.import_commit(std::move(bytes));
        state_.restore();  // A load function that fails must do so before the job keeps this rank.
      });
    }
    for (bool must_resize = false;;) {
      try {
        if (std::exchange(must_resize, false)) {
          resize();
        }
        return attempt(train);
      } catch (const resize_interrupt&) {
        must_resize = true;
      } catch (const peer_error&) {
        recover();
      } catch (const timeout_error&) {
        recover();
      }
    }
  }

 private:
  static constexpr const char* deadlock_reason =
      "no rank was lost, and the job keeps failing without progress";

  /// A stall is a reset in which no rank was lost. Either a rank was held up and has come back, or
  /// the program has a deadlock, which would recur.
  struct stall_history {
    /// Notes a stall at which the job had made `commits`, and returns whether it is a deadlock. A
    /// program may commit the restored step again in each attempt, so a few commits prove nothing.
    bool is_deadlock(std::uint64_t commits) {
      constexpr std::uint64_t real_progress = 10;
      constexpr std::uint64_t most_in_a_row = 3;
      const std::uint64_t progress = commits - std::exchange(commits_at_last, commits);
      in_a_row = progress >= real_progress ? 1 : in_a_row + 1;
      return in_a_row > (progress == 0 ? 1 : most_in_a_row);
    }

    std::uint64_t commits_at_last = 0;
    std::uint64_t in_a_row = 0;
  };

  void attempt(function_ref<void()> train) {
    state_.sync(comm_);
    share_event();
    check_not_deadlocked();
    if (comm_.size() < members_.min_size()) {
      state_.flush();  // The job may end while it waits for newcomers.
    }
    interrupt_if(members_.settle(comm_));
    event_.previous_size = std::exchange(event_.size, comm_.size());
    if (event_.resets != 0 && options_.on_resize) {
      options_.on_resize(event_);
    }
    train();
    state_.flush();
    // The last call may have succeeded here and failed on another rank. No rank may leave before
    // all have finished, because that rank would need the others to recover.
    comm_.barrier({.name = "hvcore.elastic.end"});
    members_.finish();
  }

  static void interrupt_if(bool must_resize) {
    if (must_resize) {
      throw resize_interrupt();  // NOLINT(*-exception-baseclass)
    }
  }

  /// A job that can resize is never too small, because it waits for newcomers.
  [[nodiscard]] bool is_too_small() const {
    return !members_.can_resize() && comm_.size() < members_.min_size();
  }

  void resize() {
    state_.flush();  // If rank 0 leaves, the directory belongs to the next rank 0 from then on.
    state_.export_commit([&](std::string_view bytes) {
      members_.resize(comm_, [bytes] { return bytes; }, options_.shrink);
    });
    state_.has_resized_ = true;
    ++event_.resets;
    event_.cause = "a rank has asked to enter or to leave the job";
  }

  /// Gives every rank the history of the job, which a new rank has not seen. Rank 0 knows it,
  /// because new ranks come after the old ones.
  void share_event() {
    std::string own;
    write_value(own, event_.size);
    write_value(own, event_.resets);
    write_text(own, event_.cause);
    write_value(own, recoveries_);
    write_value(own, stalls_);
    const std::string first = comm_.broadcast_bytes(own, {.name = "hvcore.elastic.event"});
    record_reader record(first);
    event_.size = record.read_value<int>();
    event_.resets = record.read_value<int>();
    event_.cause = record.read_text();
    recoveries_ = record.read_value<int>();
    stalls_ = record.read_value<stall_history>();
  }

  /// The ranks have just synced, so they have the same count of commits and reach the same verdict.
  void check_not_deadlocked() {
    const std::optional<failure> cause = std::exchange(unjudged_stall_, {});
    if (!cause || !stalls_.is_deadlock(state_.commit_count())) {
      return;
    }
    is_deadlocked_ = true;
    try {
      // A rank that had yet to reach the verdict would take this one for lost, and go on.
      comm_.barrier({.name = "hvcore.elastic.deadlock"});
    } catch (const peer_error&) {  // NOLINT(bugprone-empty-catch): that rank has given up first.
    }
    give_up(*cause, {deadlock_reason});
  }

  [[noreturn]] void give_up(failure cause, text_pieces why) {
    cause.what += concat({" (not going on: ", concat(why), ")"});
    comm_.shutdown(cause.what);
    cause.raise();
  }

  /// Recovers from the exception that is being handled. If the job cannot go on, it throws that
  /// error again, and adds the reason where the backend could have shrunk.
  void recover() {
    if constexpr (shrinking_backend<Backend>) {
      if (comm_.can_shrink() && !is_deadlocked_) {
        return reset(failure::current());
      }
    }
    throw;
  }

  void reset(const failure& cause) {
    if (const int most = std::min(options_.max_resets, members_.max_resets());
        recoveries_ >= most) {
      give_up(cause, {"max_resets is ", most});
    }
    const int before = comm_.size();
    comm_ = comm_.shrink(options_.shrink);
    if (is_too_small()) {
      give_up(cause, {comm_.size(), " ranks are left, and min_size is ", members_.min_size()});
    }
    const bool is_stall = std::ssize(comm_.parent_ranks()) == before;
    if (is_stall && unjudged_stall_) {
      give_up(cause, {deadlock_reason});  // The ranks cannot even sync.
    }
    unjudged_stall_ = is_stall ? std::optional(cause) : std::nullopt;
    ++recoveries_;
    ++event_.resets;
    event_.cause = cause.what;
    if (comm_.rank() == 0) {
      const logger log(comm_.settings().log_level, comm_.settings().log);
      log(log_level::warning, concat({cause.what, "; going on with ", comm_.size(), " ranks"}));
    }
  }

  communicator<Backend>& comm_;
  elastic_state& state_;
  const elastic_options& options_;
  membership members_;
  resize_event event_;  // Until the ranks train again, its `size` is that before the reset.
  int recoveries_ = 0;
  stall_history stalls_;
  std::optional<failure> unjudged_stall_;  // The cause of the last reset, if that was a stall.
  bool is_deadlocked_ = false;
};

}  // namespace detail

/// Calls `state.sync(comm)` and then `train(comm)`, and returns the result of `train`. Every rank
/// must call it.
///
/// It recovers from a peer_error and from a timeout_error. To do so, it replaces `comm` by a
/// communicator of the survivors, restores their newest commit, and calls `train` again. So `train`
/// must create whatever depends on the communicator, such as fusion buffers and subgroups.
///
/// If HVCORE_GROWTH is set, it also calls `train` again after a commit at which it has admitted
/// newcomers or let ranks leave. It throws left_job on a rank that leaves. See docs/growth.md.
///
/// Any other exception propagates. So does the error of a loss if the backend cannot shrink, or if
/// the loss exceeds a limit in `options`. So does an error in which no rank is lost, if it
/// recurs without progress. docs/elastic.md has the exact rule.
template <class Backend, std::invocable<communicator<Backend>&> Train>
auto run_elastic(communicator<Backend>& comm, elastic_state& state, Train&& train,
                 const elastic_options& options = {}) {
  using result = std::decay_t<std::invoke_result_t<Train&, communicator<Backend>&>>;
  detail::elastic_run loop(comm, state, options);
  if constexpr (std::is_void_v<result>) {
    loop.run([&] { train(comm); });
  } else {
    std::optional<result> last;
    loop.run([&] { last.emplace(train(comm)); });
    return std::move(*last);  // NOLINT(bugprone-unchecked-optional-access)
  }
}

}  // namespace hvcore
