// Runs the alltoalls of gloo_backend.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/gloo/connections.hpp>
#include <hvcore/detail/backends/gloo/loop_pause.hpp>

namespace hvcore::detail::gloo {

/// Gloo can wait for a send or a receive, but cannot test it. So a thread waits for the transfers
/// in the order of their starts, counts those that have finished, and wakes the caller that sleeps
/// on the out-of-band connections.
class data_plane final : public network::data_plane {
 public:
  explicit data_plane(const network::connect_context& context)
      : connections_(context), oob_(context.oob), thread_(start_thread([this] { run(); })) {}

  data_plane(const data_plane&) = delete;
  data_plane& operator=(const data_plane&) = delete;

  ~data_plane() override {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
    if (!pending_.empty()) {
      pending_.front().bytes->abortWaitSend();
      pending_.front().bytes->abortWaitRecv();
    }
    changed_.notify_one();
  }

  void start(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives) override {
    const auto is_empty = [](const_bytes bytes) { return bytes.empty(); };
    if (!std::ranges::all_of(sends, is_empty) || !std::ranges::all_of(receives, is_empty)) {
      start_transfers(sends, receives);
    }
    alltoalls_.push_back(started_);
  }

  bool try_finish_oldest() override {
    const bool has_finished = finished_ >= alltoalls_.front();
    if (has_finished) {
      alltoalls_.erase(alltoalls_.begin());
    }
    return has_finished;
  }

  [[nodiscard]] bool works_in_background() override { return finished_ < started_; }

  seconds prepare_to_sleep(std::vector<pollfd>& /*descriptors*/) override { return seconds::max(); }

  [[nodiscard]] std::vector<int> awaited() override {
    const std::lock_guard lock(mutex_);
    return pending_.empty() ? std::vector<int>() : std::vector{pending_.front().rank};
  }

  /// No further transfer is started after an error.
  [[nodiscard]] std::optional<network::connection_error> first_error() override {
    const std::lock_guard lock(mutex_);
    return error_;
  }

 private:
  struct pending_transfer {
    int rank;
    bool is_send;
    std::unique_ptr<buffer> bytes;
    bool ends_alltoall = false;
  };

  void report(int rank, const std::exception& problem) {
    const std::lock_guard lock(mutex_);
    error_ = error_.value_or(network::connection_error{rank, problem.what()});
    oob_.wake();
  }

  void start_transfers(std::span<const const_bytes> sends,
                       std::span<const mutable_bytes> receives) {
    const auto self = static_cast<std::size_t>(oob_.rank());
    const std::size_t ranks = sends.size();
    const discarded_sigpipe while_gloo_writes;
    const std::lock_guard while_posting(loop_pause_);
    // The receives are posted first, since Gloo sends only once the sender knows of the receive.
    for (std::size_t distance = 1; distance < ranks; ++distance) {
      if (const std::size_t from = (self + ranks - distance) % ranks; !receives[from].empty()) {
        start_transfer({static_cast<int>(from), false, connections_.wrap(receives[from])});
      }
    }
    for (std::size_t distance = 1; distance < ranks; ++distance) {
      if (const std::size_t to = (self + distance) % ranks; !sends[to].empty()) {
        start_transfer({static_cast<int>(to), true, connections_.wrap(sends[to])});
      }
    }
    const std::lock_guard lock(mutex_);
    if (!pending_.empty()) {
      pending_.back().ends_alltoall = true;
    }
    changed_.notify_one();
  }

  void start_transfer(pending_transfer next) {
    // A slot is Gloo's word for a tag. Between two ranks, the messages of a slot match in order.
    constexpr std::uint64_t slot = 0;
    ++started_;
    if (first_error()) {
      return;  // If this transfer finished, it would be counted in place of the one that failed.
    }
    try {
      next.is_send ? next.bytes->send(next.rank, slot) : next.bytes->recv(next.rank, slot);
    } catch (const std::exception& problem) {
      return report(next.rank, problem);
    }
    const std::lock_guard lock(mutex_);
    pending_.push_back(std::move(next));
  }

  void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return is_stopping_ || !pending_.empty(); });
      if (is_stopping_) {
        return;
      }
      const pending_transfer& next = pending_.front();
      lock.unlock();
      try {
        if (!(next.is_send ? next.bytes->waitSend(no_timeout) : next.bytes->waitRecv(no_timeout))) {
          return;
        }
      } catch (const std::exception& problem) {
        return report(next.rank, problem);
      }
      lock.lock();
      const bool ends_alltoall = next.ends_alltoall;
      pending_.pop_front();
      ++finished_;
      if (ends_alltoall) {
        oob_.wake();
      }
    }
  }

  connections connections_;
  loop_pause loop_pause_{connections_.device()};
  const control::oob_connections& oob_;
  std::vector<std::uint64_t> alltoalls_;  // For each one under way, `started_` after its start.
  std::uint64_t started_ = 0;             // These two count transfers.
  std::atomic<std::uint64_t> finished_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<pending_transfer> pending_;
  std::optional<network::connection_error> error_;
  bool is_stopping_ = false;
  joining_thread thread_;  // Declared last, so that it is joined before the rest is destroyed.
};

inline constexpr network::data_plane_kind kind{
    .name = "Gloo",
    .connect = &network::connect_data_plane<data_plane>,
    // Gloo hands each transfer to two other threads, and first asks the receiver for permission.
    .largest_direct_transfer = std::size_t{256} << 10,
    .message_size = std::size_t{1000} << 10,
    .descriptors = 1,
    .descriptors_per_rank = 1};

}  // namespace hvcore::detail::gloo
