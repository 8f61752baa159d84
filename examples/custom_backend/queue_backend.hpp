// A backend written outside the library. Its ranks are threads, which copy messages into each
// other's queues. It has only the required operations and split(), and hvcore builds every
// collective from those. docs/backends.md describes the steps.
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

/// The state that the ranks of one communicator share. The mutex guards all of it.
struct shared_state {
  /// There is one queue of messages for each sender.
  using queues = std::vector<std::deque<std::vector<std::byte>>>;

  struct inbox {
    queues control;
    queues data;
    bool has_news = false;
    std::optional<hvcore::failure> departure{};  ///< Why the rank has left, if it has.
  };

  explicit shared_state(std::size_t size) : inboxes(size, {queues(size), queues(size)}) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<inbox> inboxes;

  /// The state of each subgroup. The key is the number of the split and the subgroup's first rank.
  std::map<std::pair<int, int>, std::shared_ptr<shared_state>> children;
};

class queue_backend {
 public:
  queue_backend(std::shared_ptr<shared_state> shared, int rank)
      : shared_(std::move(shared)), rank_(rank) {}

  hvcore::backend_properties connect(const hvcore::backend_context& context) {
    watch_ = &context.watch;
    return {.place = {rank_, size(), rank_, size()}, .crowded = true};
  }

  void start_exchange(hvcore::const_bytes message) {
    send(&inbox::control, std::vector(size(), message));
  }

  hvcore::exchange_result poll_exchange() {
    if (!missing_from(&inbox::control).empty()) {
      return {};
    }
    received_ = take(&inbox::control);
    messages_.assign(received_.begin(), received_.end());
    return {messages_};
  }

  bool exchange_requested() { return std::ssize(missing_from(&inbox::control)) != size(); }
  std::vector<int> absent_ranks() { return missing_from(&inbox::control); }
  void idle(hvcore::seconds limit) { sleep(&inbox::control, limit); }

  void interrupt() {
    const std::lock_guard lock(shared_->mutex);
    wake(own());
  }

  void alltoall(std::span<const hvcore::const_bytes> sends,
                std::span<const hvcore::mutable_bytes> receives, std::size_t /*largest*/) {
    send(&inbox::data, sends);
    watch_->wait_until([&] { return missing_from(&inbox::data).empty(); },
                       [&](hvcore::seconds) { sleep(&inbox::data, watch_->longest_sleep()); },
                       [&] { return missing_from(&inbox::data); });
    for (std::size_t from = 0; const std::vector<std::byte>& part : take(&inbox::data)) {
      std::copy_n(part.begin(), receives[from].size(), receives[from].begin());
      ++from;
    }
  }

  queue_backend split(std::span<const int> members) {
    const std::lock_guard lock(shared_->mutex);
    std::shared_ptr<shared_state>& child =
        shared_->children[{++splits_, members.empty() ? -1 : members.front()}];
    if (!child) {
      child = std::make_shared<shared_state>(members.size());
    }
    return {child, static_cast<int>(std::ranges::find(members, rank_) - members.begin())};
  }

  void leave(const hvcore::failure* cause) {
    const hvcore::failure left{hvcore::failure::category::peer, rank_,
                               "rank " + std::to_string(rank_) + " has left"};
    const std::lock_guard lock(shared_->mutex);
    own().departure = cause != nullptr ? *cause : left;
    std::ranges::for_each(shared_->inboxes, [&](inbox& each) { wake(each); });
  }

 private:
  using inbox = shared_state::inbox;
  using channel = shared_state::queues inbox::*;

  [[nodiscard]] int size() const { return static_cast<int>(shared_->inboxes.size()); }
  inbox& own() { return shared_->inboxes[rank_]; }

  void wake(inbox& sleeper) {
    sleeper.has_news = true;
    shared_->changed.notify_all();
  }

  void send(channel in, std::span<const hvcore::const_bytes> parts) {
    const std::lock_guard lock(shared_->mutex);
    for (int to = 0; to < size(); ++to) {
      (shared_->inboxes[to].*in)[rank_].emplace_back(parts[to].begin(), parts[to].end());
      wake(shared_->inboxes[to]);
    }
  }

  std::vector<int> missing_from(channel in) {
    const std::lock_guard lock(shared_->mutex);
    std::vector<int> ranks;
    for (int from = 0; from < size(); ++from) {
      if ((own().*in)[from].empty()) {
        ranks.push_back(from);
      }
    }
    return ranks;
  }

  std::vector<std::vector<std::byte>> take(channel in) {
    const std::lock_guard lock(shared_->mutex);
    std::vector<std::vector<std::byte>> parts;
    for (auto& queue : own().*in) {
      parts.push_back(std::move(queue.front()));
      queue.pop_front();
    }
    return parts;
  }

  /// Sleeps until there is news or `limit` has passed. Throws if a rank has left without sending
  /// the message that this rank is waiting for.
  void sleep(channel in, hvcore::seconds limit) {
    std::unique_lock lock(shared_->mutex);
    for (int from = 0; from < size(); ++from) {
      if (const auto& departure = shared_->inboxes[from].departure;
          departure && (own().*in)[from].empty()) {
        departure->raise();
      }
    }
    shared_->changed.wait_for(lock, limit, [&] { return std::exchange(own().has_news, false); });
  }

  std::shared_ptr<shared_state> shared_;
  int rank_;
  int splits_ = 0;
  const hvcore::watchdog* watch_ = nullptr;
  std::vector<std::vector<std::byte>> received_;
  std::vector<hvcore::const_bytes> messages_;
};

static_assert(hvcore::splitting_backend<queue_backend>);

}  // namespace example
