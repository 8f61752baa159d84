// A network in memory between threads, for tests of the algorithms that run on an alltoall.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <span>
#include <vector>

#include <hvcore/detail/transport/collective_ops.hpp>

#include "support/expect.hpp"

namespace test {

/// The messages in flight between some ranks, and what each has passed as `largest`.
struct memory_network {
  explicit memory_network(std::size_t size) : queues(size * size), largest(size) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::deque<std::vector<std::byte>>> queues;  // One for each sender and receiver.
  std::vector<std::vector<std::size_t>> largest;           // For each rank, one for each transfer.
  std::size_t messages = 0;                                // How many have been sent in all.
  std::size_t bytes = 0;                                   // Their total length.
  std::set<std::size_t> connections;                       // The queues that have been used.
};

/// One rank's end of a memory_network. It enforces the contract of an overlapping_backend: it fills
/// the receives with junk at the start of a transfer and with data at its end, and fails if what is
/// being sent changes in between.
class memory_links final : public hvcore::detail::collective_ops {
 public:
  memory_links(memory_network& network, std::size_t rank)
      : collective_ops({static_cast<int>(rank), static_cast<int>(network.largest.size())}),
        network_(network) {}

  void start_alltoall(std::span<const hvcore::const_bytes> sends,
                      std::span<const hvcore::mutable_bytes> receives,
                      std::size_t largest) override {
    transfer& started = under_way_.emplace_back();
    const std::lock_guard lock(network_.mutex);
    network_.largest[self()].push_back(largest);
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      expect(sends[rank].size() <= largest && receives[rank].size() <= largest);
      if (rank == self()) {
        hvcore::detail::copy_bytes(receives[rank].data(), sends[rank].data(),
                                   receives[rank].size());
        continue;
      }
      if (!sends[rank].empty()) {
        started.sends.push_back({sends[rank], {sends[rank].begin(), sends[rank].end()}});
        network_.queues[self() * ranks() + rank].push_back(started.sends.back().copy);
        ++network_.messages;
        network_.bytes += sends[rank].size();
        network_.connections.insert(self() * ranks() + rank);
      }
      if (!receives[rank].empty()) {
        std::ranges::fill(receives[rank], std::byte{0x7b});
        started.receives.push_back({rank, receives[rank]});
      }
    }
    network_.changed.notify_all();
  }

  void finish_alltoall() override {
    expect(!under_way_.empty());
    for (const outgoing& each : under_way_.front().sends) {
      expect(std::memcmp(each.bytes.data(), each.copy.data(), each.copy.size()) == 0);
    }
    std::unique_lock lock(network_.mutex);
    for (const incoming& each : under_way_.front().receives) {
      auto& queue = network_.queues[each.sender * ranks() + self()];
      expect(network_.changed.wait_for(lock, std::chrono::seconds(30),
                                       [&] { return !queue.empty(); }));
      expect_equal(queue.front().size(), each.bytes.size());
      std::memcpy(each.bytes.data(), queue.front().data(), each.bytes.size());
      queue.pop_front();
    }
    under_way_.pop_front();
  }

  void alltoall(std::span<const hvcore::const_bytes> sends,
                std::span<const hvcore::mutable_bytes> receives, std::size_t largest) override {
    expect(under_way_.empty());
    start_alltoall(sends, receives, largest);
    finish_alltoall();
  }

  void broadcast(hvcore::mutable_bytes data, int root) override {
    broadcast_by_alltoall(data, root);
  }

  void allgather(hvcore::const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    allgather_by_alltoall(input, output, offsets);
  }

 private:
  struct outgoing {
    hvcore::const_bytes bytes;
    std::vector<std::byte> copy;
  };

  struct incoming {
    std::size_t sender;
    hvcore::mutable_bytes bytes;
  };

  struct transfer {
    std::vector<outgoing> sends;
    std::vector<incoming> receives;
  };

  memory_network& network_;
  std::deque<transfer> under_way_;
};

}  // namespace test
