// A backend from outside the library: ranks are threads, which put copies in each other's queues.
// It has only what every backend must have, and split(). hvcore builds the collectives from that.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/hvcore.hpp>

namespace example {

/// What the ranks of one communicator share.
struct switchboard {
  using queues = std::vector<std::deque<std::vector<std::byte>>>;  ///< By sender.

  struct seat {
    queues control;
    queues data;
    bool has_news = false;
    std::optional<hvcore::failure> parting{};  ///< Set once the rank has left.
  };

  explicit switchboard(std::size_t size) : seats(size, {queues(size), queues(size)}) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<seat> seats;
  std::map<std::pair<int, int>, std::shared_ptr<switchboard>> children;  ///< By split and leader.
};

class queue_backend {
 public:
  queue_backend(std::shared_ptr<switchboard> board, int rank)
      : board_(std::move(board)), rank_(rank) {}

  hvcore::backend_properties connect(const hvcore::backend_context& context) {
    watch_ = &context.watch;
    return {.place = {rank_, size(), rank_, size()}, .crowded = true};
  }

  void start_exchange(hvcore::const_bytes message) {
    post(&seat::control, std::vector(size(), message));
  }

  hvcore::exchange_result poll_exchange() {
    if (!missing_from(&seat::control).empty()) {
      return {};
    }
    heard_ = take(&seat::control);
    messages_.assign(heard_.begin(), heard_.end());
    return {messages_};
  }

  bool exchange_requested() { return std::ssize(missing_from(&seat::control)) != size(); }
  std::vector<int> absent_ranks() { return missing_from(&seat::control); }
  void idle(hvcore::seconds limit) { sleep(&seat::control, limit); }

  void interrupt() {
    const std::lock_guard lock(board_->mutex);
    wake(own());
  }

  void alltoall(std::span<const hvcore::const_bytes> sends,
                std::span<const hvcore::mutable_bytes> receives, std::size_t /*largest*/) {
    post(&seat::data, sends);
    watch_->wait_until([&] { return missing_from(&seat::data).empty(); },
                       [&](hvcore::seconds) { sleep(&seat::data, watch_->longest_sleep()); },
                       [&] { return missing_from(&seat::data); });
    for (std::size_t from = 0; const std::vector<std::byte>& part : take(&seat::data)) {
      std::copy_n(part.begin(), receives[from].size(), receives[from].begin());
      ++from;
    }
  }

  queue_backend split(std::span<const int> members) {
    const std::lock_guard lock(board_->mutex);
    std::shared_ptr<switchboard>& child =
        board_->children[{++splits_, members.empty() ? -1 : members.front()}];
    if (!child) {
      child = std::make_shared<switchboard>(members.size());
    }
    return {child, static_cast<int>(std::ranges::find(members, rank_) - members.begin())};
  }

  void leave(const hvcore::failure* notice) {
    const hvcore::failure left{hvcore::failure::category::peer, rank_,
                               "rank " + std::to_string(rank_) + " has left"};
    const std::lock_guard lock(board_->mutex);
    own().parting = notice != nullptr ? *notice : left;
    std::ranges::for_each(board_->seats, [&](seat& each) { wake(each); });
  }

 private:
  using seat = switchboard::seat;
  using lane = switchboard::queues seat::*;

  [[nodiscard]] int size() const { return static_cast<int>(board_->seats.size()); }
  seat& own() { return board_->seats[rank_]; }

  void wake(seat& sleeper) {
    sleeper.has_news = true;
    board_->changed.notify_all();
  }

  void post(lane in, std::span<const hvcore::const_bytes> parts) {
    const std::lock_guard lock(board_->mutex);
    for (int to = 0; to < size(); ++to) {
      (board_->seats[to].*in)[rank_].emplace_back(parts[to].begin(), parts[to].end());
      wake(board_->seats[to]);
    }
  }

  std::vector<int> missing_from(lane in) {
    const std::lock_guard lock(board_->mutex);
    std::vector<int> ranks;
    for (int from = 0; from < size(); ++from) {
      if ((own().*in)[from].empty()) {
        ranks.push_back(from);
      }
    }
    return ranks;
  }

  std::vector<std::vector<std::byte>> take(lane in) {
    const std::lock_guard lock(board_->mutex);
    std::vector<std::vector<std::byte>> parts;
    for (auto& queue : own().*in) {
      parts.push_back(std::move(queue.front()));
      queue.pop_front();
    }
    return parts;
  }

  /// Throws if a rank has left without doing its part.
  void sleep(lane in, hvcore::seconds limit) {
    std::unique_lock lock(board_->mutex);
    for (int from = 0; from < size(); ++from) {
      if (const auto& parting = board_->seats[from].parting; parting && (own().*in)[from].empty()) {
        parting->raise();
      }
    }
    board_->changed.wait_for(lock, limit, [&] { return std::exchange(own().has_news, false); });
  }

  std::shared_ptr<switchboard> board_;
  int rank_;
  int splits_ = 0;
  const hvcore::watchdog* watch_ = nullptr;
  std::vector<std::vector<std::byte>> heard_;
  std::vector<hvcore::const_bytes> messages_;
};

static_assert(hvcore::splitting_backend<queue_backend>);

}  // namespace example
