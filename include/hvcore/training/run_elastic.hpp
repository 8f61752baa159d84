#pragma once

#include <concepts>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include <hvcore/communicator.hpp>
#include <hvcore/training/elastic_state.hpp>

namespace hvcore {

struct resize_event {
  int previous_size = 0;
  int size = 0;
  int resets = 0;       ///< That the job has been through.
  std::string cause{};  ///< The error that led to the last.
};

struct elastic_options {
  /// With fewer ranks than this, the job fails.
  int min_size = 1;

  /// One more reset than this fails the job.
  int max_resets = std::numeric_limits<int>::max();

  /// Called on every rank after a reset, replacements too, once the state has been restored.
  std::function<void(const resize_event&)> on_resize{};

  shrink_options shrink{};
};

namespace detail {

template <class Backend>
class elastic_run {
 public:
  elastic_run(communicator<Backend>& comm, elastic_state& state, const elastic_options& options)
      : comm_(comm), state_(state), options_(options), event_{.size = comm.size()} {
    if (comm.size() < options.min_size) {
      raise<usage_error>(
          {"the job has ", comm.size(), " ranks, and min_size is ", options.min_size});
    }
  }

  void run(function_ref<void()> train) {
    while (true) {
      try {
        return attempt(train);
      } catch (const peer_error&) {
        recover();
      } catch (const timeout_error&) {
        recover();
      }
    }
  }

 private:
  void attempt(function_ref<void()> train) {
    state_.sync(comm_);
    share_event();
    if (event_.resets != 0 && options_.on_resize) {
      options_.on_resize(event_);
    }
    train();
    state_.flush();
    // A rank whose last call failed still needs the others.
    comm_.barrier({.name = "hvcore.elastic.end"});
  }

  /// Replacements have not seen what happened, but rank 0 is a survivor if any is.
  void share_event() {
    text own;
    write_value(own, event_.size);
    write_value(own, event_.resets);
    write_text(own, event_.cause);
    const std::string first = comm_.broadcast_bytes(own.str(), {.name = "hvcore.elastic.event"});
    record_reader record(first);
    event_.previous_size = record.read_value<int>();
    event_.resets = record.read_value<int>();
    event_.cause = record.read_text();
    event_.size = comm_.size();
  }

  /// While an error is being handled. Throws that again, saying why, if the job cannot go on.
  void recover() {
    if constexpr (shrinking_backend<Backend>) {
      if (comm_.can_shrink()) {
        return reset(failure::current());
      }
    }
    throw;
  }

  void reset(failure cause) {
    const auto give_up = [&](text_pieces why) {
      cause.what += concat({" (not going on: ", concat(why), ")"});
      comm_.shutdown(cause.what);
      cause.raise();
    };
    if (event_.resets >= options_.max_resets) {
      give_up({"max_resets is ", options_.max_resets});
    }
    const int before = comm_.size();
    comm_ = comm_.shrink(options_.shrink);
    if (comm_.size() < options_.min_size) {
      give_up({comm_.size(), " ranks are left, and min_size is ", options_.min_size});
    }
    // Ranks that are all there and wait for each other would do so again.
    if (cause.kind == failure::category::timeout && std::ssize(comm_.parent_ranks()) == before) {
      give_up({"no rank was lost"});
    }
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
  resize_event event_;
};

}  // namespace detail

/// Syncs `state`, calls `train(comm)` and returns its result. If a rank is lost, it replaces `comm`
/// by that of the survivors and starts again from their newest commit. Any other error propagates,
/// as does a loss on a backend that cannot shrink.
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
