#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string_view>
#include <utility>

#include <hvcore/engine/background_thread.hpp>
#include <hvcore/engine/driver.hpp>
#include <hvcore/engine/ending.hpp>
#include <hvcore/engine/request_table.hpp>
#include <hvcore/platform/thread.hpp>
#include <hvcore/support/function_ref.hpp>
#include <hvcore/support/lean_vector.hpp>
#include <hvcore/support/owned.hpp>

namespace hvcore::detail {

/// Shares one driver among a communicator's threads.
///
/// Whoever holds the turn drives, without the mutex. A thread that waits for a call takes the turn
/// if it is free, so a blocking call involves no other thread. The background thread takes it when
/// requests are pending and nobody waits, and gives it up as soon as somebody does.
class scheduler : private completion_handler {
 protected:
  static constexpr clock::time_point never = clock::time_point::max();

  /// How long a thread drives.
  struct goal {
    const operation* call = nullptr;  ///< Until it finishes. Null for the background thread.
    clock::time_point deadline = never;
    bool until_queued = false;  ///< The call need not finish on the GPU.
    bool once = false;          ///< Only as far as it goes without waiting.
  };

  [[gnu::cold]] scheduler(owned<transport> link, const config& settings, lineage ancestry)
      : settings_(settings),
        watch_(settings_),
        link_(std::move(link)),
        properties_(link_->connect(backend_context_)),
        driver_(*link_, properties_, settings_, std::move(ancestry), watch_.log_, *this),
        uses_background_(settings.background_thread &&
                         properties_.threads == threading::background),
        table_(properties_.place, settings.max_pending) {
    watch_.rank_ = properties_.place.rank;
    watch_.spin_.yields = properties_.crowded;
    if (const std::string_view name = defaults::unknown_variable(); !name.empty()) {
      watch_.log(log_level::warning,
                 concat({in_quotes(name), " is not one of hvcore's variables"}));
    }
    if (settings.background_thread && !uses_background_) {
      watch_.log(log_level::info,
                 "the backend's thread level allows no background thread, so "
                 "requests progress only in wait(), test() and blocking calls");
    }
  }

  ~scheduler() = default;

  static bool is_finished(const operation& op) { return op.state == operation::stage::finished; }

  [[nodiscard, gnu::noinline]] bool is_on_gpu(ticket queued) const {
    return queued != 0 && !gpu_->has_finished(queued);
  }

  [[nodiscard]] bool has_driver() const { return driving_ != thread_id(); }

  [[nodiscard]] bool can_take_turn() const { return !has_driver() && !ending_.has_begun(); }

  [[nodiscard]] bool may_drive_here() const {
    const thread_id self = this_thread_id();
    return driving_ != self && (properties_.threads != threading::creator || self == creator_);
  }

  void signal_inbox() {
    has_inbox_.store(true, std::memory_order_relaxed);  // A hint; the mutex orders the inbox.
    if (parked_) {
      parked_ = false;
      link_->interrupt();
    }
  }

  [[gnu::cold]] void wait_for_driver(std::unique_lock<std::mutex>& lock,
                                     clock::time_point deadline) {
    ++waiters_;
    if (has_driver() && driving_ == background_.id()) {
      link_->interrupt();
    }
    if (deadline == never) {
      changed_.wait(lock);
    } else {
      changed_.wait_until(lock, deadline);
    }
    --waiters_;
    if (!has_driver() && (has_work() || gpu_is_busy_)) {
      background_.request();  // It may have held back for this thread, which may now be leaving.
    }
  }

  // ---- The turn ----

  void take_turn(std::unique_lock<std::mutex>& lock, const goal& aim) {
    if (aim.call != nullptr) {
      background_.postpone();
    }
    empty_inbox();
    hold_turn(lock, [&] { drive(aim); });
  }

  /// Does `work` without the mutex. If that throws, the communicator ends.
  void hold_turn(std::unique_lock<std::mutex>& lock, function_ref<void()> work) {
    driving_ = this_thread_id();
    lock.unlock();
    try {
      work();
      const bool gpu_is_busy = gpu_ && gpu_->watch();
      lock.lock();
      gpu_is_busy_ = gpu_is_busy;
    } catch (...) {
      lock.lock();
      fail();
    }
    if (ending_.has_begun()) {
      close(lock);
    }
    driving_ = {};
    parked_ = false;
    driver_is_busy_ = !closed_ && driver_.is_busy();
    if (waiters_ != 0) {
      changed_.notify_all();
    } else if ((has_work() || gpu_is_busy_) && this_thread_id() != background_.id()) {
      background_.request();
    }
  }

  [[gnu::noinline]] void empty_inbox() {
    has_inbox_.store(false, std::memory_order_relaxed);
    driver_.adopt(table_.inbox());
    if (!table_.remark().empty()) {
      driver_.adopt_remark(std::exchange(table_.remark(), {}));
    }
  }

  /// Ranks that have this one's message will start its transfers. Where those cannot be given up, a
  /// rank that is leaving still sees the round through if it can.
  [[nodiscard, gnu::cold]] bool owes_a_round() const {
    return !properties_.abandons_transfers && driver_.is_exchanging() && ending_.is_recent();
  }

  /// Only the driver finishes calls, so it may read their state without the mutex.
  [[nodiscard]] bool is_reached(const goal& aim) const {
    if (ending_.has_begun()) {
      return !owes_a_round();
    }
    if (aim.call == nullptr) {
      return waiters_.load(std::memory_order_relaxed) != 0 ||
             (!has_inbox_.load(std::memory_order_relaxed) && !driver_.is_busy());
    }
    return is_finished(*aim.call) || (aim.deadline != never && clock::now() >= aim.deadline);
  }

  /// Returns whether that got anywhere.
  [[gnu::noinline]] bool advance(const goal& aim) {
    if (has_inbox_.load(std::memory_order_relaxed)) {
      const std::lock_guard lock(mutex_);
      empty_inbox();
    }
    return is_reached(aim) || driver_.step();
  }

  void drive(const goal& aim) {
    // The background thread may share a core with the computation that it is meant to overlap.
    const spin_policy in_background{.budget = std::chrono::microseconds(10), .makes_room = false};
    const spin_policy spin = aim.call != nullptr ? watch_.spin_ : in_background;
    while (!is_reached(aim)) {
      const bool once = aim.once && !ending_.has_begun();  // Else it is to see a round through.
      if (once && !advance(aim)) {
        driver_.rest(seconds::zero());
        break;
      }
      if (!once && !spin_until(spin, [&] { return advance(aim); })) {
        rest_until_advanced(aim);
      }
    }
    if (aim.deadline != never && !is_finished(*aim.call) && !ending_.has_begun()) {
      driver_.rest(seconds::zero());  // Or a series of short waits would never see a lost rank.
    }
    driver_.trace().flush();
  }

  [[gnu::cold]] void rest_until_advanced(const goal& aim) {
    // The background thread first lets new calls gather, or each would wake it and cost a round.
    bool lets_gather = aim.call == nullptr;
    do {
      // In mid-round a new call has to wait anyway; between rounds it must wake this thread.
      std::unique_lock lock(mutex_);
      const bool has_news = has_inbox_.load(std::memory_order_relaxed);
      const bool is_between_rounds = !has_news && !driver_.is_exchanging();
      const bool gathers = is_between_rounds && std::exchange(lets_gather, false);
      parked_ = is_between_rounds && !gathers;
      lock.unlock();
      if (!has_news) {
        const seconds longest =
            std::clamp<seconds>(aim.deadline - clock::now(), {}, watch_.longest_sleep());
        driver_.rest(gathers ? std::min(settings_.background_delay, longest) : longest);
      }
    } while (!advance(aim));
  }

  void complete(const lean_vector<operation*>& finished) override {
    const std::lock_guard lock(mutex_);
    for (operation* op : finished) {
      table_.finish(*op);
    }
    if (waiters_ != 0) {
      changed_.notify_all();
    }
  }

  // ---- The background thread ----

  [[nodiscard]] bool has_work() const { return table_.has_work() || driver_is_busy_; }

  /// It starts with the first request, so a program of blocking calls never has one.
  void prepare_background() {
    if (uses_background_ && !background_.is_started() && !ending_.has_begun()) {
      background_.start([this] { run_background(); });
    }
  }

  /// It also watches a busy GPU, since callers may wait on a stream, for ever if a rank is lost.
  [[gnu::cold]] void run_background() {
    if (gpu_) {
      gpu_->bind_thread();
    }
    std::unique_lock lock(mutex_);
    while (!ending_.has_begun()) {
      background_.pause(lock, gpu_is_busy_);
      for (bool looks = gpu_is_busy_; (looks || has_work()) && can_take_turn() && waiters_ == 0;
           looks = false) {
        take_turn(lock, {});
      }
    }
  }

  // ---- The end ----

  /// For the driver, while it handles what a round or transfer has thrown.
  [[gnu::cold]] void fail() {
    if (!ending_.has_begun()) {
      ending_.by_failure();
      hurry_all();
    }
  }

  [[gnu::cold]] void end(std::unique_lock<std::mutex>& lock, std::string_view reason) {
    if (!ending_.has_begun()) {
      ending_.by_request(reason, table_.unheard_refusal());
      hurry_all();
    }
    if (!reason.empty()) {
      ending_.make_urgent();
    }
    if (driving_ == this_thread_id()) {
      return;  // Called from an allocator or log sink; this thread's turn is about to end.
    }
    while (has_driver()) {
      link_->interrupt();
      wait_for_driver(lock, never);
    }
    if (!closed_ && owes_a_round() && may_drive_here()) {
      take_turn(lock, {});
    }
    close(lock);
  }

  void hurry_all() {
    ++watch_.hurried_;
    background_.hurry();
  }

  /// The other ranks' GPUs need this one to do what it has queued. This holds the turn meanwhile.
  [[gnu::cold]] void drain_gpu(std::unique_lock<std::mutex>& lock) {
    const thread_id previous = std::exchange(driving_, this_thread_id());
    const clock::time_point start = clock::now();
    while (ending_.has_time() && is_on_gpu(gpu_->last_batch())) {
      lock.unlock();
      try {
        gpu_->watch();
        gpu_->wait_briefly(gpu_->last_batch(), clock::now() - start);
        lock.lock();
      } catch (...) {
        lock.lock();
        ending_.by_failure();
      }
    }
    driving_ = previous;
  }

  /// Needs the turn, or the mutex while nobody has it.
  [[gnu::cold]] void close(std::unique_lock<std::mutex>& lock) {
    if (closed_) {
      return;
    }
    if (gpu_) {
      drain_gpu(lock);
    }
    closed_ = true;
    link_->leave(ending_.notice());
    if (gpu_) {
      gpu_->close(ending_.cause(), ending_.is_orderly());
    }
    if (ending_.notice() != nullptr && driver_.trace().is_on()) {
      driver_.trace().noted("failure", ending_.notice()->what);
    }
    driver_.trace().flush(true);
    table_.cut_all_short();
    changed_.notify_all();
  }

  config settings_;
  watchdog watch_;
  backend_context backend_context_{settings_, watch_};
  owned<transport> link_;
  backend_properties properties_;
  owned<device> gpu_;
  driver driver_;  // Belongs to whoever holds the turn.
  bool uses_background_;
  thread_id creator_ = this_thread_id();

  std::mutex mutex_;  // Guards all below. The driver also polls the atomic ones without it.
  std::condition_variable changed_;  // A call has finished, or the turn is free.
  request_table table_;
  thread_id driving_{};
  std::atomic<int> waiters_ = 0;  // Threads asleep on `changed_`.
  std::atomic<bool> has_inbox_ = false;
  bool parked_ = false;  // The driver may be asleep between rounds.
  bool driver_is_busy_ = false;
  bool gpu_is_busy_ = false;

  background_thread background_{settings_.background_delay};
  ending ending_{properties_.place.rank};
  bool closed_ = false;
};

}  // namespace hvcore::detail
