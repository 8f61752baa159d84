// Transfers among a subset of ranks. The collectives between hosts are built from these.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/detail/transport/collective_ops.hpp>
#include <hvcore/detail/transport/workspace.hpp>

namespace hvcore::detail {

/// Some ranks of a collective_ops that send data only to each other. Its members are numbered from
/// 0. Each transfer is one alltoall of the underlying operations, so all their ranks must make it,
/// each on its own group, and with the same `largest`.
class rank_group {
 public:
  /// `members` lists the group's ranks, as `ops` numbers them. A rank that belongs to no group
  /// passes the members of any, and transfers only empty spans. `self` is this rank's number.
  rank_group(collective_ops& ops, std::vector<int> members, std::size_t self)
      : ops_(ops),
        members_(std::move(members)),
        self_(self),
        sends_(ops.ranks()),
        receives_(ops.ranks()) {}

  /// Makes a group of all the ranks of `ops`.
  explicit rank_group(collective_ops& ops)
      : rank_group(ops, std::vector<int>(ops.ranks()), ops.self()) {
    std::iota(members_.begin(), members_.end(), 0);
  }

  [[nodiscard]] std::size_t size() const { return members_.size(); }
  [[nodiscard]] std::size_t self() const { return self_; }

  /// These return the member that is `distance` from this one on a ring. It is at most size().
  [[nodiscard]] std::size_t after(std::size_t distance) const {
    return (self_ + distance) % size();
  }
  [[nodiscard]] std::size_t before(std::size_t distance) const { return after(size() - distance); }

  /// Sends `send_to(member)` to each member, and fills `receive_from(member)` from it. Both
  /// functions are called once for each member, in order.
  template <class SendTo, class ReceiveFrom>
  void alltoall(SendTo send_to, ReceiveFrom receive_from, std::size_t largest) {
    fill_lists(send_to, receive_from);
    ops_.alltoall(sends_, receives_, largest);
    clear_lists();
  }

  template <class SendTo, class ReceiveFrom>
  void start_alltoall(SendTo send_to, ReceiveFrom receive_from, std::size_t largest) {
    fill_lists(send_to, receive_from);
    ops_.start_alltoall(sends_, receives_, largest);
    clear_lists();
  }

  /// Starts to send to the member that is `distance` after this one, and to receive from the one
  /// that is as far before it.
  void start_shift(std::size_t distance, const_bytes outgoing, mutable_bytes incoming,
                   std::size_t largest) {
    const_bytes& send = sends_[rank_of(after(distance))];
    mutable_bytes& receive = receives_[rank_of(before(distance))];
    send = outgoing;
    receive = incoming;
    ops_.start_alltoall(sends_, receives_, largest);
    send = {};
    receive = {};
  }

  /// Waits for the oldest transfer that has been started.
  void finish() { ops_.finish_alltoall(); }

  void shift(std::size_t distance, const_bytes outgoing, mutable_bytes incoming,
             std::size_t largest) {
    start_shift(distance, outgoing, incoming, largest);
    finish();
  }

  /// Returns whether workspace::reduce() can take this member's values where they lie, so that it
  /// need not send them to itself.
  [[nodiscard]] bool keeps_own_values() const { return size() <= max_scattered_inputs; }

  /// Lists one array for each member. They start at `first` and lie `stride` bytes apart, as they
  /// do after an alltoall. But if `own` is not null, it stands for this member's array.
  std::span<const std::byte* const> arrays(const std::byte* first, std::size_t stride,
                                           const std::byte* own = nullptr) {
    arrays_.resize(size());
    for (std::size_t member = 0; member < size(); ++member) {
      arrays_[member] = member == self_ && own != nullptr ? own : first + member * stride;
    }
    return arrays_;
  }

  /// Does the reducescatter of a segment_reducing_backend, on a group of all ranks. If the
  /// underlying operations have none of their own, this is reducescatter_by_alltoall().
  void reducescatter(workspace& work, const reduction& how, std::span<const const_bytes> shards,
                     std::byte* incoming, std::byte* output) {
    if (ops_.reduces_segments()) {
      return ops_.reducescatter(how, shards, output);
    }
    reducescatter_by_alltoall(work, how, shards, incoming, output);
  }

  /// `incoming` is as for exchange_shards().
  void reducescatter_by_alltoall(workspace& work, const reduction& how,
                                 std::span<const const_bytes> shards, std::byte* incoming,
                                 std::byte* output) {
    const std::span<const std::byte* const> inputs = exchange_shards(shards, incoming);
    if (!shards[self_].empty()) {
      work.reduce(how, inputs, output, shards[self_].size() / how.element.size);
    }
  }

  /// Sends each member its shard, and returns this member's shard from each. `incoming` is scratch
  /// memory with room for all of those.
  std::span<const std::byte* const> exchange_shards(std::span<const const_bytes> shards,
                                                    std::byte* incoming) {
    const const_bytes own = shards[self_];
    const auto receive_from = [&](std::size_t member) {
      const bool stays = member == self_ && keeps_own_values();
      return mutable_bytes(incoming + member * own.size(), stays ? 0 : own.size());
    };
    alltoall([&](std::size_t member) { return shards[member]; }, receive_from,
             std::ranges::max(shards, {}, &const_bytes::size).size());
    return arrays(incoming, own.size(), keeps_own_values() ? own.data() : nullptr);
  }

 private:
  [[nodiscard]] std::size_t rank_of(std::size_t member) const {
    return static_cast<std::size_t>(members_[member]);
  }

  template <class SendTo, class ReceiveFrom>
  void fill_lists(SendTo send_to, ReceiveFrom receive_from) {
    for (std::size_t member = 0; member < size(); ++member) {
      sends_[rank_of(member)] = send_to(member);
      receives_[rank_of(member)] = receive_from(member);
    }
  }

  void clear_lists() {
    fill_lists([](std::size_t) { return const_bytes(); },
               [](std::size_t) { return mutable_bytes(); });
  }

  collective_ops& ops_;
  std::vector<int> members_;
  std::size_t self_;

  // These are indexed by rank. All their entries are empty between transfers.
  std::vector<const_bytes> sends_;
  std::vector<mutable_bytes> receives_;
  std::vector<const std::byte*> arrays_;
};

}  // namespace hvcore::detail
