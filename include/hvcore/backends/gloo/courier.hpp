#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/backends/gloo/connections.hpp>

namespace hvcore::detail::over_gloo {

/// A connection that Gloo has given up on.
struct breakage {
  int rank;
  std::string what;
  clock::time_point when = clock::now();
};

/// Sends and receives. Gloo cannot be asked whether one has finished, only made to wait for it, so
/// a thread waits for each in turn and counts them.
class courier {
 public:
  courier(const connections& links, const network::lifelines& lines)
      : links_(links), lines_(lines), thread_(start_helper([this] { run(); })) {}

  courier(const courier&) = delete;
  courier& operator=(const courier&) = delete;

  /// Afterwards Gloo touches none of the bytes.
  ~courier() {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
    if (!errands_.empty()) {
      errands_.front().bytes->abortWaitSend();
      errands_.front().bytes->abortWaitRecv();
    }
    changed_.notify_one();
  }

  /// `keep` lives until the bytes have gone.
  void send(int rank, slot in, const_bytes bytes, std::shared_ptr<void> keep = {}) {
    start({rank, true, std::move(keep), links_.wrap(bytes)}, in);
  }

  void receive(int rank, slot in, mutable_bytes bytes) {
    start({rank, false, {}, links_.wrap(bytes)}, in);
  }

  /// Ends a batch, and returns what has_finished() takes for it and all before.
  std::uint64_t dispatch() {
    const std::lock_guard lock(mutex_);
    if (!errands_.empty()) {
      errands_.back().is_awaited = true;
    }
    changed_.notify_one();
    return started_;
  }

  [[nodiscard]] bool has_finished(std::uint64_t batch) const { return finished_ >= batch; }

  /// The rank that holds the rest up, if any.
  [[nodiscard]] std::vector<int> awaited() {
    const std::lock_guard lock(mutex_);
    return errands_.empty() ? std::vector<int>() : std::vector{errands_.front().rank};
  }

  [[nodiscard]] std::optional<breakage> broken() {
    const std::lock_guard lock(mutex_);
    return broken_;
  }

 private:
  struct errand {
    int rank;
    bool is_send;
    std::shared_ptr<void> keep;
    std::unique_ptr<buffer> bytes;
    bool is_awaited = false;
  };

  void report(int rank, const std::exception& problem) {
    const std::lock_guard lock(mutex_);
    broken_ = broken_.value_or(breakage{rank, problem.what()});
    lines_.wake();
  }

  void start(errand next, slot in) {
    ++started_;
    if (broken()) {
      return;  // Or it could be counted in place of the one that failed.
    }
    try {
      const auto number = static_cast<std::uint64_t>(in);
      next.is_send ? next.bytes->send(next.rank, number) : next.bytes->recv(next.rank, number);
    } catch (const std::exception& problem) {
      return report(next.rank, problem);
    }
    const std::lock_guard lock(mutex_);
    errands_.push_back(std::move(next));
  }

  void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return is_stopping_ || !errands_.empty(); });
      if (is_stopping_) {
        return;
      }
      const errand& next = errands_.front();
      lock.unlock();
      try {
        if (!(next.is_send ? next.bytes->waitSend(for_ever) : next.bytes->waitRecv(for_ever))) {
          return;
        }
      } catch (const std::exception& problem) {
        return report(next.rank, problem);
      }
      lock.lock();
      const bool is_awaited = next.is_awaited;
      errands_.pop_front();
      ++finished_;
      if (is_awaited) {
        lines_.wake();
      }
    }
  }

  const connections& links_;
  const network::lifelines& lines_;
  std::uint64_t started_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<errand> errands_;
  std::optional<breakage> broken_;
  bool is_stopping_ = false;
  joining_thread thread_;  // Last, so that it is joined first.
};

}  // namespace hvcore::detail::over_gloo
