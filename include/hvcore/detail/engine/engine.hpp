// The engine is the part of a communicator that does not depend on any type. This file has the
// calls that the application's threads make; the progress engine does the work behind them.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/detail/engine/connection.hpp>
#include <hvcore/detail/engine/progress_engine.hpp>
#include <hvcore/detail/engine/settings_check.hpp>
#include <hvcore/detail/os/exit_monitor.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/support/floating_point.hpp>

namespace hvcore::detail {

/// Any thread may call the engine, and several at once.
class engine {
 public:
  /// Connects to the other ranks, and checks that their settings agree.
  [[gnu::cold]] static std::shared_ptr<engine> connect(std::unique_ptr<transport> backend,
                                                       const config& settings,
                                                       group_origin origin) {
    check(settings);
    // A forked child has the engine's memory but not its threads, and must not tell the other ranks
    // that its parent has left. So it leaks the engine.
    const auto destroy = [](engine* self) {
      if (!self->fork_.in_child()) {
        delete self;
      }
    };
    std::shared_ptr<engine> made(new engine(std::move(backend), settings, std::move(origin)),
                                 destroy);
    made->start_up();
    return made;
  }

  engine(const engine&) = delete;
  engine& operator=(const engine&) = delete;
  [[gnu::cold]] ~engine() { shut_down({}); }

  [[nodiscard]] const group_info& group() const { return connection_.group(); }
  [[nodiscard]] const counters& totals() const { return progress_.totals(); }
  std::size_t next_serial_number() { return ++serial_numbers_; }

  [[gnu::cold]] void add_fusion_buffer(const std::shared_ptr<const shared_block>& block,
                                       std::size_t size) {
    const engine_lock lock = progress_.lock();
    progress_.table().fusion_buffers().add(block, size);
  }

  /// Submits a call, waits for it, and throws its error.
  void run(const call& request) {
    engine_lock lock = enter();
    operation* const op = submit_blocking(lock, request, no_deadline);
    if (op == nullptr) {
      return;
    }
    await(lock, *op, no_deadline);
    if (const std::unique_ptr<failure> problem = release(*op)) {
      problem->raise();
    }
  }

  /// Submits a call. Exactly one call of wait() or drop() must follow.
  operation& start(const call& request) {
    engine_lock lock = enter();
    operation& op = *submit_or_fail(lock, request, [&] {
      prepare_for_request();
      return &progress_.submit(lock, request);
    });
    op.exceptions_at_start = std::uncaught_exceptions();
    if (op.call.header.is_captured()) {
      // Only one thread at a time may touch a graph, and the caller goes on capturing after this.
      progress_.progress_until(lock, op, no_deadline);
      return op;
    }
    request.is_message() ? progress_.start_message(lock, op) : progress_.request_thread(lock);
    return op;
  }

  /// Does what run() does, but stops waiting after about `limit`, so that the caller can handle
  /// signals. Returns null if the fast path has completed the call. Otherwise it returns what
  /// start() would. The call must not be on the GPU.
  operation* start_blocking(const call& request, seconds limit) {
    const clock::time_point deadline = deadline_after(limit);
    engine_lock lock = enter();
    submit_or_fail(lock, request, [&] {
      prepare_for_request();
      return nullptr;
    });
    operation* const op = submit_blocking(lock, request, deadline);
    if (op != nullptr) {
      op->exceptions_at_start = std::uncaught_exceptions();
      progress_.progress_until(lock, *op, deadline);
      if (!op->is_finished()) {
        progress_.expedite();
      }
    }
    return op;
  }

  /// Has `listener` told when a call finishes, or at once if it has. The listener must outlive the
  /// call, and replaces any earlier one. A null `op` counts as finished.
  void notify(operation* op, completion_listener& listener) {
    const engine_lock lock = enter();
    if (!progress_.has_thread()) {
      raise<usage_error>({"a completion callback needs the progress thread, which ",
                          "config::background_thread or the backend's thread level rules out"});
    }
    if (op == nullptr || op->is_finished()) {
      return listener.on_finished();
    }
    op->listener = &listener;
    progress_.expedite();
  }

  /// Ends the communicator because the exception being handled arose while the caller was preparing
  /// `request`, and throws.
  [[noreturn, gnu::cold]] void fail_submission(const call& request) {
    engine_lock lock = enter();
    progress_.fail_submission(lock, request);
  }

  /// Waits until the host has finished a call, and returns its failure or null. The call's work may
  /// still be queued on the GPU; `last_batch` is set to the last batch of that work, or to 0.
  std::unique_ptr<failure> wait(operation& op, ticket& last_batch) {
    engine_lock lock = enter();
    progress_.progress_until(lock, op, no_deadline);
    progress_.note_result_taken();
    last_batch = op.last_batch;
    return release(op);
  }

  /// Returns whether the call is done, on the GPU too. It does not wait for other ranks' calls.
  bool test(operation& op) {
    engine_lock lock = enter();
    if (is_done(op)) {
      return true;
    }
    if (progress_.has_thread()) {
      progress_.expedite();
    } else {
      progress_.poll(lock, &op);
    }
    return is_done(op);
  }

  /// Waits at most about `limit`, and returns whether the call is done. After wait(), pass a null
  /// `op` and the `last_batch` that wait() gave.
  bool wait_for(operation* op, ticket last_batch, seconds limit) {
    const clock::time_point deadline = deadline_after(limit);
    engine_lock lock = enter();
    if (op == nullptr) {
      await_gpu(lock, last_batch, deadline);
      return is_done(last_batch);
    }
    await(lock, *op, deadline);
    if (!progress_.has_thread() && !is_done(*op)) {
      progress_.poll(lock, op);  // Even a limit of zero must make some progress.
    }
    return is_done(*op);
  }

  /// Waits at most about `limit`, and returns whether wait() would return at once.
  bool wait_until_queued(const operation& op, seconds limit) {
    const clock::time_point deadline = deadline_after(limit);
    engine_lock lock = enter();
    progress_.progress_until(lock, op, deadline);
    return op.is_finished();
  }

  /// Waits for a batch on the GPU, and throws if it has failed. If `consumer` is not null, that
  /// stream waits instead of the calling thread.
  [[gnu::cold]] void wait_for_gpu(ticket queued, const cuda_stream* consumer) {
    engine_lock lock = enter();
    if (consumer != nullptr && !is_closed()) {
      lock.unlock();
      connection_.gpu()->order_after(queued, *consumer);
      return;
    }
    await_gpu(lock, queued, no_deadline);
    if (progress_.poll_unfinished(queued)) {
      progress_.shutdown().cause().raise();
    }
  }

  /// Returns whether wait_for_gpu() would return or throw at once.
  [[gnu::cold]] bool test_gpu(ticket queued) {
    engine_lock lock = enter();
    if (!progress_.has_thread()) {
      progress_.poll(lock, nullptr);
    }
    return is_done(queued);
  }

  /// Disposes of a request that nobody waited for: waits for it, and logs its failure. While an
  /// exception is propagating or the process is exiting with an error, it waits only
  /// `shutdown_grace` and then ends the communicator.
  [[gnu::cold]] void drop(operation& op) noexcept {
    if (fork_.in_child()) {
      return;
    }
    const bool is_exiting = is_exiting_with_error;
    const bool unwinding = is_exiting || std::uncaught_exceptions() > op.exceptions_at_start;
    engine_lock lock = progress_.lock();
    const bool may_wait = !progress_.holds_token() && progress_.may_call_backend();
    if (may_wait && unwinding) {
      connection_.shorten_waits();
      await(lock, op, deadline_after(shutdown_grace));
      connection_.restore_waits();
    } else if (may_wait) {
      await(lock, op, no_deadline);
    }
    if (!is_done(op)) {
      const char* const occasion = is_exiting ? " while it was exiting with an error"
                                              : " while an exception was propagating";
      progress_.stop(lock, concat({"it dropped its request for ", label_of(op.call),
                                   unwinding ? occasion : " where it could not wait for it"}));
    }
    const std::string report = unwinding ? std::string() : report_if_failed(op);
    release(op);
    lock.unlock();
    if (!report.empty()) {
      connection_.log()(log_level::error, report);
    }
  }

  /// Fails the pending calls and tells the other ranks. It does not wait for them to answer.
  [[gnu::cold]] void shut_down(std::string_view reason) noexcept {
    if (fork_.in_child()) {
      return;
    }
    engine_lock lock = progress_.lock();
    progress_.stop(lock, reason);
    if (!progress_.holds_token()) {
      progress_.join_threads(lock);
    }
  }

  /// Shuts down, so that the caller has the backend to itself. It may be called only once.
  void end_for_recovery() {
    engine_lock lock = enter();
    if (std::exchange(is_recovering_, true)) {
      raise<usage_error>({"shrink() has been called on this communicator; use its result"});
    }
    lock.unlock();
    shut_down("it called shrink()");
    if (device* const gpu = connection_.gpu()) {
      gpu->await_stop(connection_.settings().start_timeout);
    }
  }

 private:
  [[gnu::cold]] engine(std::unique_ptr<transport> backend, const config& settings,
                       group_origin origin)
      : connection_(std::move(backend), settings, std::move(origin)), progress_(connection_) {}

  /// This is apart from the constructor so that the destructor tells the other ranks if it throws.
  /// No other thread knows the engine yet, so it does not need the progress token.
  [[gnu::cold]] void start_up() {
    compare_settings(connection_.peers(), group().place, group().settings, connection_.watch());
    progress_.connect_device();
    connection_.finish_start_up();
    if (connection_.awaits_admission()) {
      shut_down(
          "this process is a newcomer (HVCORE_JOB_HOSTS), and can make no call until its job has "
          "admitted it, in run_elastic()");
      connection_.mark_as_newcomer();
    }
  }

  /// Locks the mutex, after checking that the calling thread may use the communicator.
  [[gnu::noinline]] engine_lock enter() {
    if (fork_.in_child()) {
      raise<usage_error>({"a communicator cannot be used in a process forked after it was made"});
    }
    engine_lock lock = progress_.lock();
    if (progress_.holds_token()) {
      raise<usage_error>({"an allocator or log sink must not call its communicator"});
    }
    if (!progress_.may_call_backend()) {
      raise<usage_error>(
          {"the backend allows only the thread that made the communicator to "
           "use it; with MPI, pass MPI_THREAD_MULTIPLE to MPI_Init_thread"});
    }
    return lock;
  }

  /// A request may be left pending, and so needs the progress thread and the exit monitor.
  void prepare_for_request() {
    if (!std::exchange(has_had_request_, true)) {
      monitor_exit();
    }
    progress_.start_thread();
  }

  [[gnu::always_inline]] operation* submit_blocking(engine_lock& lock, const call& request,
                                                    clock::time_point deadline) {
    return submit_or_fail(lock, request, [&] {
      return request.is_message() ? progress_.submit_blocking_message(lock, request, deadline)
                                  : progress_.submit_blocking(lock, request, deadline);
    });
  }

  /// A call that is rejected with a usage_error still counts as a call. One that fails in any other
  /// way has not been counted, so it ends the communicator.
  template <class Submit>
  [[gnu::always_inline]] operation* submit_or_fail(engine_lock& lock, const call& request,
                                                   Submit submit) {
    try {
      return submit();
    } catch (const usage_error&) {
      throw;
    } catch (...) {
      progress_.fail_submission(lock, request);
    }
  }

  /// A limit that is negative or not a number counts as zero. A huge one must not overflow.
  static clock::time_point deadline_after(seconds limit) {
    const seconds longest = std::chrono::years(30);
    const seconds span = !is_nan(limit.count()) && limit > seconds::zero()
                             ? std::min(limit, longest)
                             : seconds::zero();
    return clock::now() + std::chrono::duration_cast<clock::duration>(span);
  }

  [[nodiscard]] bool is_closed() const { return progress_.shutdown().is_closed(); }

  /// Whether the GPU has finished a batch, or never will.
  [[nodiscard]] bool is_done(ticket queued) {
    return is_closed() || !progress_.poll_unfinished(queued);
  }

  [[nodiscard]] bool is_done(const operation& op) {
    return op.is_finished() && is_done(op.last_batch);
  }

  /// Whether the communicator ended before the call was done.
  [[nodiscard]] bool was_cancelled(const operation& op) {
    return is_closed() && (op.was_cancelled || progress_.poll_unfinished(op.last_batch));
  }

  /// Returns when the call is done, or the deadline has passed.
  void await(engine_lock& lock, const operation& op, clock::time_point deadline) {
    progress_.progress_until(lock, op, deadline);
    if (connection_.gpu() != nullptr && op.is_finished()) {
      await_gpu(lock, op.last_batch, deadline);
    }
  }

  /// Between its looks at the GPU, this polls the round loop, to notice a failure and to let other
  /// calls make progress.
  [[gnu::cold]] void await_gpu(engine_lock& lock, ticket queued, clock::time_point deadline) {
    const clock::time_point start = clock::now();
    for (clock::time_point now = start; !is_done(queued) && now < deadline; now = clock::now()) {
      if (now != start) {
        progress_.poll(lock, nullptr);
      }
      const scoped_unlock unlocked(lock);
      connection_.gpu()->wait_briefly(queued, now - start);
    }
  }

  [[nodiscard, gnu::cold]] std::string report_if_failed(const operation& op) {
    const failure* const problem =
        was_cancelled(op) ? &progress_.shutdown().cause() : op.error.get();
    if (problem == nullptr && (op.result == nullptr || !op.result->thrown)) {
      return {};
    }
    return concat({"nobody waited for ", label_of(op.call), ", which failed: ",
                   problem != nullptr ? problem->what : failure::of(op.result->thrown).what});
  }

  /// Frees a finished operation for reuse, and returns its failure or null.
  [[gnu::noinline]] std::unique_ptr<failure> release(operation& op) {
    std::unique_ptr<failure> problem = std::move(op.error);
    if (was_cancelled(op)) {
      problem = copy_of(progress_.shutdown().cause());
    } else if (problem) {
      connection_.annotate(*problem);
    } else if (op.call.header.is_captured()) {
      problem = join_capture(op);
    }
    progress_.table().release(op);
    return problem;
  }

  /// The host cannot wait for work that is only captured, so the call's own stream waits instead.
  [[nodiscard, gnu::cold, gnu::noinline]] std::unique_ptr<failure> join_capture(
      const operation& op) const try {
    connection_.gpu()->order_after(op.last_batch, op.stream);
    return nullptr;
  } catch (const usage_error&) {
    return copy_of(failure::current());
  }

  [[gnu::cold, gnu::noinline]] static std::unique_ptr<failure> copy_of(const failure& cause) {
    return std::make_unique<failure>(cause);
  }

  connection connection_;
  progress_engine progress_;
  fork_detector fork_;
  std::atomic<std::size_t> serial_numbers_ = 0;
  bool has_had_request_ = false;  // The mutex guards this and the next.
  bool is_recovering_ = false;
};

}  // namespace hvcore::detail
