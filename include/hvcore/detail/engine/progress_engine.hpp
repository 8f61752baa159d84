// The progress engine decides which thread runs the round loop and the message loop, and for how
// long.
//
// A thread that waits for a call takes the progress token if it is free, so a blocking call
// involves no other thread. The progress thread takes the token when requests are pending and
// nobody waits, and gives it up as soon as somebody does.
//
// Locks are taken in this order:
//   1. The progress token. A thread that waits for it unlocks the engine's mutex meanwhile.
//   2. The engine's mutex.
//   3. The GPU's locks.
//   4. The backend's own locks.
// The timeline file's mutex comes after any of these, and no other lock is taken under it.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/engine/connection.hpp>
#include <hvcore/detail/engine/progress_thread.hpp>
#include <hvcore/detail/engine/progress_token.hpp>
#include <hvcore/detail/engine/request_table.hpp>
#include <hvcore/detail/engine/shutdown_state.hpp>
#include <hvcore/detail/os/float_mode.hpp>
#include <hvcore/detail/os/spin.hpp>
#include <hvcore/detail/os/thread.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail {

/// Says how long a thread keeps the progress token.
struct progress_goal {
  /// The thread keeps it until this call finishes. Without a call, it keeps the token until no work
  /// is left or another thread waits.
  const operation* call = nullptr;
  clock::time_point deadline = no_deadline;
  bool without_waiting = false;  ///< The thread also stops as soon as it would have to wait.
};

/// The public functions need the engine's mutex to be locked. The exceptions are lock(), totals(),
/// and connect_device(), which runs before any thread of the application knows the engine.
class progress_engine final : private completion_handler, private device_owner {
 public:
  [[gnu::cold]] explicit progress_engine(connection& connected)
      : connection_(connected),
        peers_(connected.peers()),
        has_thread_(connected.settings().background_thread &&
                    connected.properties().threads == threading::background),
        table_(connected.group().place, connected.settings().max_pending),
        thread_(connected.settings().background_delay),
        tokens_(connected, *this, table_, thread_),
        shutdown_(connected.group().place.rank) {
    if (connected.settings().background_thread && !has_thread_) {
      connected.log()(log_level::info,
                      "the backend's thread level allows no background thread, so "
                      "requests progress only in wait(), test() and blocking calls");
    }
  }

  progress_engine(const progress_engine&) = delete;
  progress_engine& operator=(const progress_engine&) = delete;
  [[gnu::cold]] ~progress_engine() = default;

  [[nodiscard]] engine_lock lock() { return engine_lock(mutex_); }
  [[nodiscard]] const counters& totals() const { return tokens_.totals(); }

  [[nodiscard]] request_table& table() { return table_; }
  [[nodiscard]] const shutdown_state& shutdown() const { return shutdown_; }
  [[nodiscard]] bool has_thread() const { return has_thread_; }
  [[nodiscard]] bool holds_token() const { return tokens_.is_held_by(this_thread_id()); }

  /// Whether the backend's thread level lets the calling thread use it.
  [[nodiscard]] bool may_call_backend() const {
    return connection_.properties().threads != threading::creator || this_thread_id() == creator_;
  }

  /// Connects the backend's GPU, if it has one. A failure stops the engine, and is thrown on.
  [[gnu::cold]] void connect_device() {
    const engine_lock held = lock();  // This keeps the GPU's watchdog thread out.
    try {
      connection_.connect_device(*this);
    } catch (...) {
      stop_on_failure();
      throw;
    }
    if (connection_.gpu() != nullptr) {
      progress_token(tokens_)->attach(*connection_.gpu());
    }
  }

  // ---- Submitting ----

  /// Queues a call for one of the loops. Throws usage_error if the call is rejected.
  [[gnu::noinline]] operation& submit(engine_lock& lock, const call& request) {
    const bool on_device = connection_.gpu() != nullptr && request.on_device();
    if (on_device && shutdown_.is_running()) {
      mark_stream(lock, request.stream);
    }
    if (!shutdown_.is_running()) {
      shutdown_.cause().raise();
    }
    const bool is_traced = connection_.group().origin.file->is_open();
    const clock::time_point now = is_traced ? clock::now() : clock::time_point();
    if (request.is_message()) {
      return submit_message(request, on_device, now);
    }
    operation* op = nullptr;
    try {
      op = &table_.submit(request, connection_.gpu(), on_device ? &mark_ : nullptr);
    } catch (const usage_error&) {
      announce_rejection(lock);
      throw;
    }
    op->submitted_at = now;
    signal_inbox();
    return *op;
  }

  /// Submits a blocking call, and may work on it until `deadline`. Returns null if the fast path
  /// has completed it. The fast path is flattened into this, because its many small calls would add
  /// a fifth to its time.
  [[gnu::flatten]] operation* submit_blocking(engine_lock& lock, const call& request,
                                              clock::time_point deadline) {
    if (fast_path::applies_to(request, connection_) && can_take_token() && !tokens_.has_work()) {
      const progress_token token(tokens_);
      fast_path* const path = token->fast_path_for(request);
      if (path != nullptr && path->prepare(request, table_)) {
        return run_fast_path(lock, token, *path, request, deadline);
      }
    }
    return &submit(lock, request);
  }

  /// Does for a send or a receive what submit_blocking() does.
  operation* submit_blocking_message(engine_lock& lock, const call& request,
                                     clock::time_point deadline) {
    if (!can_take_token() || tokens_.has_work() || request.on_device()) {
      return &submit(lock, request);
    }
    table_.check_message(request, connection_.gpu(), nullptr);
    const progress_token token(tokens_);
    try {
      if (token.messages().try_complete(request)) {
        return nullptr;
      }
    } catch (...) {
      fail_and_close(lock, token);
    }
    operation* const op = &submit(lock, request);
    progress(lock, token, {.call = op, .deadline = deadline});
    return op;
  }

  /// Starts the progress thread if need be. A program of blocking calls alone never has one.
  void start_thread() {
    if (has_thread_ && !thread_.is_started() && shutdown_.is_running()) {
      thread_.start([this] { run_thread(); });
    }
  }

  /// Says that the caller will not wait for what it has submitted.
  void request_thread(engine_lock& lock) {
    thread_.request();
    if (thread_.may_start_early() && table_.has_one_unfinished() && has_thread_ &&
        can_take_token()) {
      start_early_if_awaited(lock);
    }
  }

  /// Does for a message what request_thread() does, but first sends what can be sent at once.
  [[gnu::noinline]] void start_message(engine_lock& lock, const operation& op) {
    if (can_take_token()) {
      const progress_token token(tokens_);
      token.messages().adopt(table_.message_inbox());
      run_unlocked(lock, token, [&] { token.messages().start(); });
    }
    if (!op.is_finished()) {
      thread_.request_soon();
    }
  }

  void note_result_taken() { thread_.note_result_taken(); }

  // ---- Making progress ----

  /// Returns when `op` has finished on the host, or the deadline has passed.
  void progress_until(engine_lock& lock, const operation& op, clock::time_point deadline) {
    while (!op.is_finished() && (deadline == no_deadline || clock::now() < deadline)) {
      if (can_take_token()) {
        progress(lock, progress_token(tokens_), {.call = &op, .deadline = deadline});
      } else {
        tokens_.wait(lock, deadline);
      }
    }
  }

  /// If the token is free, makes what progress is possible without waiting. `op` may be null.
  void poll(engine_lock& lock, const operation* op) {
    if (can_take_token()) {
      progress(lock, progress_token(tokens_), {.call = op, .without_waiting = true});
    }
  }

  /// Whether the GPU has yet to finish a batch. If the batch has ended, this has it confirmed.
  [[nodiscard, gnu::noinline]] bool poll_unfinished(ticket queued) {
    device* const gpu = connection_.gpu();
    if (queued == 0 || gpu->has_finished(queued)) {
      return false;
    }
    if (gpu->has_ended(queued) && (tokens_.is_free() || holds_token()) && may_call_backend()) {
      gpu->confirm();
    } else if (gpu->has_ended(queued) && shutdown_.is_running()) {
      peers_.interrupt();  // The holder of the token confirms the batch when it wakes.
    }
    return !gpu->has_finished(queued);
  }

  /// Has the submitted calls sent without the progress thread's usual delay.
  void expedite() {
    thread_.request_now();
    if (!tokens_.is_free() && has_inbox_.load(std::memory_order_relaxed)) {
      peers_.interrupt();
    }
  }

  // ---- Stopping ----

  /// Closes the engine, which fails the pending calls and tells the other ranks. If the calling
  /// thread holds the token, it is inside an allocator or a log sink, and the engine closes when
  /// that has returned.
  [[gnu::cold]] void stop(engine_lock& lock, std::string_view reason) {
    if (shutdown_.is_running()) {
      shutdown_.stop_on_request(reason, table_.unannounced_rejection());
      hurry_threads();
    }
    if (!reason.empty()) {
      shutdown_.make_urgent();
    }
    if (holds_token()) {
      return;
    }
    while (!tokens_.is_free()) {
      peers_.interrupt();
      tokens_.wait(lock, no_deadline);
    }
    const progress_token token(tokens_);
    if (!shutdown_.is_closed() && must_finish_round(token) && may_call_backend()) {
      progress(lock, token, {});
    }
    close(lock, token);
  }

  /// Ends the communicator because the exception being handled has kept this rank from making
  /// `request`, and throws. The other ranks would otherwise match that call with this rank's next.
  [[noreturn, gnu::cold]] void fail_submission(engine_lock& lock, const call& request) {
    if (!shutdown_.is_running()) {
      throw;
    }
    try {
      raise<backend_error>({"cannot submit the ", traits_of(request.header.kind).name,
                            request.name.empty() ? "" : concat({" of ", in_quotes(request.name)}),
                            ": ", failure::current().what});
    } catch (...) {
      stop_on_failure();
    }
    stop(lock, {});
    shutdown_.cause().raise();
  }

  /// Waits for the progress thread and the GPU's watchdog thread to end. The engine must be closed.
  [[gnu::cold]] void join_threads(engine_lock& lock) {
    joining_thread thread = thread_.release();
    const scoped_unlock unlocked(lock);
    thread = {};
    if (connection_.gpu() != nullptr) {
      connection_.gpu()->join_watchdog();
    }
  }

 private:
  [[nodiscard]] bool can_take_token() const { return tokens_.is_free() && shutdown_.is_running(); }

  [[gnu::noinline]] void start_early_if_awaited(engine_lock& lock) {
    bool is_awaited = false;
    {
      const progress_token token(tokens_);
      if (!token->is_in_round()) {
        run_unlocked(lock, token, [&] { is_awaited = peers_.exchange_requested(); });
      }
    }
    if (is_awaited) {
      thread_.request_early_start();
    }
  }

  // ---- The GPU ----

  /// Sets `mark_`. CUDA blocks this thread if the stream is full, and the stream may be waiting for
  /// a lost rank, so the mutex must be free for the thread that notices the loss.
  [[gnu::noinline]] void mark_stream(engine_lock& lock, cuda_stream producer) {
    std::unique_ptr<stream_mark> mark = std::move(mark_);
    {
      const scoped_unlock unlocked(lock);
      connection_.gpu()->mark(mark, producer);
    }
    mark_ = std::move(mark);
  }

  [[gnu::cold]] void watch_or_stop(const failure* cause) override {
    engine_lock lock(mutex_, std::try_to_lock);
    if (!lock || !shutdown_.is_running()) {
      return;
    }
    if (tokens_.is_free()) {
      run_unlocked(lock, progress_token(tokens_), [] {});
      return;
    }
    try {
      if (cause != nullptr) {
        cause->raise();
      }
    } catch (...) {
      stop_on_failure();
    }
    peers_.interrupt();
  }

  [[gnu::cold]] void announce_failure(const failure& cause, bool has_backend) override try {
    cause.raise();
  } catch (...) {
    const failure for_peers = failure_for_peers(connection_.group().place.rank);
    has_backend ? connection_.leave(&for_peers) : connection_.mark_failed(for_peers);
  }

  // ---- The inbox: calls that are submitted, and that the loops have yet to take ----

  operation& submit_message(const call& request, bool on_device, clock::time_point now) {
    if (connection_.messages() == nullptr) {
      raise<usage_error>({"this backend cannot send or receive messages, because it has no ",
                          "message_channel; see messaging_backend in <hvcore/backend.hpp>"});
    }
    operation& op = table_.submit_message(request, connection_.gpu(), on_device ? &mark_ : nullptr);
    op.submitted_at = now;
    // A message need not wait for the end of a round.
    wakes_for_inbox_ = !tokens_.is_free() && !holds_token();
    signal_inbox();
    return op;
  }

  void signal_inbox() {
    has_inbox_.store(true, std::memory_order_relaxed);
    if (std::exchange(wakes_for_inbox_, false)) {
      peers_.interrupt();
    }
  }

  [[gnu::noinline]] void take_inbox(const progress_token& token) {
    has_inbox_.store(false, std::memory_order_relaxed);
    token->adopt(table_.inbox());
    token.messages().adopt(table_.message_inbox());
    if (!table_.rejection_note().empty()) {
      token->adopt_rejection_note(std::exchange(table_.rejection_note(), {}));
    }
  }

  /// The caller gets an exception and will not wait, so the progress thread tells the other ranks.
  [[gnu::cold]] void announce_rejection(engine_lock& lock) {
    if (table_.has_too_many_rejections()) {
      stop(lock, "it refused too many calls that the other ranks never made");
      return;
    }
    signal_inbox();
    start_thread();
    thread_.request();
  }

  void complete(const std::vector<operation*>& finished) override {
    const std::lock_guard lock(mutex_);
    for (operation* op : finished) {
      table_.finish(*op);
    }
    tokens_.wake_waiters();
  }

  // ---- With the token ----

  /// Returns null if the call has succeeded, and otherwise the operation that it has become. The
  /// mutex stays locked while it negotiates, so that no other call can take this one's key.
  operation* run_fast_path(engine_lock& lock, const progress_token& token, fast_path& path,
                           const call& request, clock::time_point deadline) {
    operation* op = nullptr;
    try {
      path.start(request);
      const standard_float_mode for_the_kernels;  // Here its cost overlaps with the wait.
      if (!path.await_match(request, table_)) {
        op = &leave_fast_path(lock, token, request);
      } else if (path.is_immediate()) {
        path.run();
        return nullptr;
      } else if (run_unlocked(lock, token, [&] { path.run(); })) {
        return nullptr;
      }
    } catch (...) {
      fail_and_close(lock, token);
    }
    if (op == nullptr) {
      shutdown_.cause().raise();
    }
    progress(lock, token, {.call = op, .deadline = deadline});
    return op;
  }

  [[gnu::noinline]] operation& leave_fast_path(engine_lock& lock, const progress_token& token,
                                               const call& request) {
    operation& op = submit(lock, request);
    token->adopt_fast_path_round(table_.inbox());
    return op;
  }

  /// Ends the communicator because of the exception being handled, and throws the cause.
  [[noreturn, gnu::cold, gnu::noinline]] void fail_and_close(engine_lock& lock,
                                                             const progress_token& token) {
    stop_on_failure();
    close(lock, token);
    shutdown_.cause().raise();
  }

  [[gnu::noinline]] void progress(engine_lock& lock, const progress_token& token,
                                  const progress_goal& goal) {
    if (goal.call != nullptr) {
      thread_.note_caller_progress();
    }
    take_inbox(token);
    run_unlocked(lock, token, [&] { run_rounds(token, goal); });
  }

  /// Does `work` with the mutex unlocked, and returns whether it succeeded. An exception stops the
  /// engine. If the engine has stopped for any reason, this closes it.
  [[gnu::noinline]] bool run_unlocked(engine_lock& lock, const progress_token& token,
                                      function_ref<void()> work) {
    bool succeeded = false;
    try {
      const scoped_unlock unlocked(lock);
      work();
      token->watch_gpu();
      succeeded = true;
    } catch (...) {
      stop_on_failure();
    }
    wakes_for_inbox_ = false;
    if (!shutdown_.is_running()) {
      close(lock, token);
    }
    return succeeded;
  }

  // ---- With the token, and without the mutex ----

  void run_rounds(const progress_token& token, const progress_goal& goal) {
    // The progress thread may share a core with the computation that it is meant to overlap.
    const spin_policy brief{.budget = std::chrono::microseconds(10), .yields_to_waker = false};
    const spin_policy spin = goal.call != nullptr ? connection_.spin() : brief;
    while (!is_reached(token, goal)) {
      // A stopping engine gets here only if must_finish_round(), and then has to wait for it.
      const bool may_wait = !goal.without_waiting || !shutdown_.is_running();
      if (!may_wait && !advance(token, goal)) {
        token.idle(seconds::zero(), goal.call);
        break;
      }
      if (may_wait && !spin_until(spin, [&] { return advance(token, goal); })) {
        sleep_until_advanced(token, goal);
      }
    }
    if (goal.deadline != no_deadline && !goal.call->is_finished() && shutdown_.is_running()) {
      // Without this, short waits would never notice a lost rank.
      token.idle(seconds::zero(), goal.call);
    }
    token->timeline().flush();
  }

  /// Only the holder of the token finishes calls, so it may read their state without the mutex.
  [[nodiscard]] bool is_reached(const progress_token& token, const progress_goal& goal) const {
    if (!shutdown_.is_running()) {
      return !must_finish_round(token);
    }
    if (goal.call == nullptr) {
      return tokens_.has_waiters() ||
             (!has_inbox_.load(std::memory_order_relaxed) && !token.is_busy());
    }
    return goal.call->is_finished() ||
           (goal.deadline != no_deadline && clock::now() >= goal.deadline);
  }

  /// Ranks that have received this rank's control message will start the transfers of its calls.
  /// If the backend cannot cancel a transfer, a rank that leaves tries to finish the round first.
  [[nodiscard, gnu::cold]] bool must_finish_round(const progress_token& token) const {
    return !connection_.properties().abandons_transfers && token->is_in_round() &&
           shutdown_.is_recent();
  }

  /// Returns whether a round has finished, a message has moved or the goal is reached.
  [[gnu::noinline]] bool advance(const progress_token& token, const progress_goal& goal) {
    if (has_inbox_.load(std::memory_order_relaxed)) {
      const std::lock_guard lock(mutex_);
      take_inbox(token);
    }
    return is_reached(token, goal) || token.step();
  }

  [[gnu::cold]] void sleep_until_advanced(const progress_token& token, const progress_goal& goal) {
    // The progress thread first lets new calls accumulate, or each would wake it and cost a round.
    bool delay_is_due = goal.call == nullptr;
    do {
      // A new call must wake this thread between rounds. During a round it has to wait anyway.
      engine_lock lock(mutex_);
      const bool has_inbox = has_inbox_.load(std::memory_order_relaxed);
      const bool is_between_rounds = !has_inbox && !token->is_in_round();
      const bool delays = is_between_rounds && std::exchange(delay_is_due, false);
      wakes_for_inbox_ = is_between_rounds && !delays;
      lock.unlock();
      if (!has_inbox) {
        const seconds longest = std::clamp<seconds>(goal.deadline - clock::now(), {},
                                                    connection_.watch().longest_sleep());
        token.idle(delays ? std::min(connection_.settings().background_delay, longest) : longest,
                   goal.call);
      }
    } while (!advance(token, goal));
  }

  // ---- The progress thread ----

  [[gnu::cold]] void run_thread() {
    drop_timer_slack();
    engine_lock lock(mutex_);
    while (shutdown_.is_running()) {
      thread_.wait_for_work(lock);
      while (tokens_.has_work() && can_take_token() && !tokens_.has_waiters()) {
        progress(lock, progress_token(tokens_), {});
      }
    }
  }

  // ---- Stopping ----

  /// Takes the cause from the exception being handled, unless the engine has stopped already.
  [[gnu::cold]] void stop_on_failure() {
    if (shutdown_.is_running()) {
      shutdown_.stop_on_failure(connection_);
      hurry_threads();
    }
  }

  void hurry_threads() {
    connection_.shorten_waits();
    thread_.request_now();
  }

  /// Waits for the work that is queued on this rank's GPU, because the other ranks' GPUs need it.
  [[gnu::cold]] void drain_gpu(engine_lock& lock, device& gpu, ticket last) {
    const clock::time_point start = clock::now();
    while (shutdown_.may_drain_gpu() && poll_unfinished(last)) {
      try {
        const scoped_unlock unlocked(lock);
        gpu.watch();
        gpu.wait_briefly(last, clock::now() - start);
      } catch (...) {
        shutdown_.stop_on_failure(connection_);
      }
    }
  }

  /// Takes the engine from stopping to closed. Releasing the token then wakes the waiting threads.
  [[gnu::cold]] void close(engine_lock& lock, const progress_token& token) {
    if (shutdown_.is_closed()) {
      return;
    }
    device* const gpu = connection_.gpu();
    if (gpu != nullptr) {
      drain_gpu(lock, *gpu, gpu->last_batch());
      for (ticket drained = 0; drained != gpu->last_replay() && shutdown_.may_drain_gpu();) {
        drained = gpu->last_replay();  // The end of one replay may start the next.
        drain_gpu(lock, *gpu, drained);
      }
      if (gpu->abandon()) {
        shutdown_.note_abandoned_work();
      }
    }
    shutdown_.mark_closed();
    const failure* const peers_cause = shutdown_.peers_cause();
    connection_.leave(peers_cause);
    if (gpu != nullptr) {
      gpu->close(shutdown_.cause(), shutdown_.is_orderly());
    }
    if (peers_cause != nullptr && token->timeline().is_on()) {
      token->timeline().record_report("failure", peers_cause->what);
    }
    token->timeline().flush(true);
    table_.cancel_pending();
  }

  connection& connection_;
  transport& peers_;
  const bool has_thread_;
  const thread_id creator_ = this_thread_id();

  std::mutex mutex_;  // It guards the members below, except the loops inside `tokens_`.
  request_table table_;
  progress_thread thread_;
  token_manager tokens_;
  shutdown_state shutdown_;
  std::unique_ptr<stream_mark> mark_;  // For the call that is being submitted, and then for reuse.
  // The holder of the token polls this without the mutex, and then locks it to take the inbox.
  std::atomic<bool> has_inbox_ = false;
  bool wakes_for_inbox_ = false;  // The holder may be asleep, and a new call must interrupt it.
};

}  // namespace hvcore::detail
