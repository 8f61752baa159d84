// The network of NCCL's stand-in, which has one channel for each ordered pair of ranks.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <vector>

#include "internals.hpp"

namespace stand_in {

/// The two ends of a message must have made the same call.
using call_signature = std::array<std::size_t, 5>;

struct message {
  int peer;
  const std::byte* from;  ///< Null to receive.
  std::byte* to;
  std::size_t size;
  call_signature call;
};

/// This lies in memory that the ranks share.
class network {
 public:
  static constexpr int max_ranks = 8;

  /// Each rank's entry is 0 until it has connected, and then its device number plus 1.
  std::array<std::atomic<int>, max_ranks> members;
  std::array<std::atomic<int>, max_ranks> processes;
  std::atomic<int> leaving;
  std::atomic<bool> has_aborted;  ///< Unfinished work then ends on every rank, with no result.

  /// Moves all of a group's messages. Returns false if it gave up because `must_stop()`.
  template <class MustStop>
  bool carry(int rank, std::vector<message> messages, MustStop must_stop) {
    while (!messages.empty() && !must_stop()) {
      std::array<bool, 2 * max_ranks> is_busy{};  // A channel's messages go in order.
      bool moved = false;
      for (message& each : messages) {
        const bool sends = each.from != nullptr;
        if (!std::exchange(is_busy[2 * each.peer + (sends ? 1 : 0)], true)) {
          moved |=
              sends ? channels_[rank][each.peer].put(each) : channels_[each.peer][rank].take(each);
        }
      }
      std::erase_if(messages, [](const message& each) { return each.size == 0; });
      if (!moved) {
        pause_briefly();
      }
    }
    return messages.empty();
  }

 private:
  struct channel {
    bool put(message& sent) {
      if (length != 0) {
        return false;
      }
      const std::size_t part = std::min(sent.size, bytes.size());
      call = sent.call;
      std::memcpy(bytes.data(), std::exchange(sent.from, sent.from + part), part);
      sent.size -= part;
      length = part;
      return true;
    }

    bool take(message& received) {
      const std::size_t part = length;
      if (part == 0) {
        return false;
      }
      if (call != received.call) {
        broken_rule("all ranks make the same NCCL calls, with the same counts, in the same order");
      }
      std::memcpy(std::exchange(received.to, received.to + part), bytes.data(), part);
      received.size -= part;
      length = 0;
      return true;
    }

    std::atomic<std::size_t> length;
    call_signature call;
    std::array<std::byte, 1 << 17> bytes;
  };

  std::array<std::array<channel, max_ranks>, max_ranks> channels_;
};

}  // namespace stand_in
