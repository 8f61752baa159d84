// The state of a connected network backend, its waits, and its one transfer, the alltoall.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/network/control_transport.hpp>
#include <hvcore/detail/backends/network/tcp_packets.hpp>
#include <hvcore/detail/control/exchange.hpp>
#include <hvcore/detail/os/spin.hpp>
#include <hvcore/detail/recovery/network_consensus.hpp>
#include <hvcore/detail/recovery/resizable_group.hpp>

namespace hvcore::detail::network {

/// Everything that one rank holds for one group. The member functions do not lock; callers go
/// through use().
struct session final : resizable_group {
  explicit session(std::shared_ptr<control::oob_connections> connected)
      : oob(std::move(connected)) {}

  /// Calls `action(*this)` under the session's lock.
  template <class Action>
  decltype(auto) use(Action action) {
    const std::lock_guard lock(mutex);
    return action(*this);
  }

  /// Throws if a rank has died or aborted.
  void check_peers() {
    channel.check_for_abort();
    oob->check_none_lost();
  }

  /// Also throws if one of `ranks` has left in good order. This is for a wait that needs them.
  void check_present(std::span<const int> ranks) {
    check_peers();
    for (const int rank : ranks) {
      if (oob->has_sent_close(rank)) {
        channel.raise_departure_of(rank);
      }
    }
  }

  void check_all_present() { check_present(oob->other_ranks()); }

  /// Makes sure of a direct connection to each partner of the exchange.
  [[gnu::cold]] void connect_partners() {
    streams.connect(exchange.partners(), *watch, [&] { check_all_present(); });
    transport.set_partners(exchange.partners());
  }

  /// Sleeps once outside a transfer, for at most `limit`. Throws if the wait can never end.
  void idle(seconds limit) {
    const int awaited = exchange.awaited_partner();
    rest(limit, transport.first_error(awaited), [&](std::vector<pollfd>& sockets) {
      exchange.is_open() ? transport.list_for_exchange(awaited, sockets)
                         : transport.list_for_request(sockets);
    });
  }

  void start_alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives) {
    const auto self = static_cast<std::size_t>(channel.rank());
    if (data) {
      remote_sends_.assign(sends.begin(), sends.end());
      remote_receives_.assign(receives.begin(), receives.end());
      remote_sends_[self] = {};
      remote_receives_[self] = {};
      or_abandon([&] { data->start(remote_sends_, remote_receives_); });
    }
    copy_bytes(receives[self].data(), sends[self].data(), receives[self].size());
  }

  /// Waits for the oldest alltoall that is under way.
  void finish_alltoall() {
    if (data) {
      or_abandon([&] { wait_for_data(); });
    }
    channel.finish_operation();
  }

  /// Does what message_channel::wait() does. It answers no liveness probe, because a rank that only
  /// waits for a message is absent from the others' collective.
  void wait_for_packets(std::span<const int> ranks, seconds limit) {
    check_peers();
    // The connections of a rank that has left end while this one may still be reading from them.
    std::optional<connection_error> broken = packets->first_error(ranks);
    if (broken && has_left(broken->rank)) {
      return;
    }
    fail_if_broken_for_long(broken);
    descriptors_.clear();
    if (limit > seconds::zero() && packets->prepare_to_sleep(descriptors_)) {
      oob->sleep(limit, [&](std::vector<pollfd>& sockets) { sockets = descriptors_; });
    }
  }

  /// Packets that still arrive from `rank` come before any error of the connections to it.
  void note_input_from(int rank) { broken_rank_ = broken_rank_ == rank ? -1 : broken_rank_; }

  /// Does what message_channel::has_left() does. The close message takes another connection than
  /// the packets, and may overtake them, so their number comes with it.
  [[nodiscard]] bool has_left(int rank) const {
    const std::string* const count = oob->peek(rank, control::oob_tag::packet_count);
    return oob->has_sent_close(rank) &&
           (count == nullptr || packet_counts[static_cast<std::size_t>(rank)].received >=
                                    record_reader(*count).read_value<std::uint64_t>());
  }

  /// Tells the other ranks that this one leaves, and disconnects. The out-of-band connections stay
  /// open for recovery.
  void leave(const failure* cause) {
    if (cause != nullptr && cause->kind == failure::category::peer) {
      await_end_of(cause->rank);
    }
    for (const int rank : channel.other_ranks()) {
      if (const std::uint64_t sent = packet_counts[static_cast<std::size_t>(rank)].sent) {
        oob->send(rank, control::oob_tag::packet_count, text_in(bytes_of(sent)));
      }
    }
    exchange.leave(cause, channel.other_ranks());
    if (own_packets && cause == nullptr) {
      own_packets->linger();
    }
    own_packets.reset();
    data.reset();
    transport.set_partners({});
    streams.close();
  }

  [[nodiscard]] std::string_view library() const override { return library_name; }

  void retire() override {
    use([](session& own) { own.oob->retire(); });
  }

  std::string_view library_name;  // Empty until the backend has connected.
  std::mutex mutex;  // Orders the thread that makes progress and those that call check_peers().
  const watchdog* watch = nullptr;  // Null until the backend has connected.
  std::shared_ptr<control::oob_connections> oob;
  direct_connections streams{*oob};
  control_transport transport{*oob, streams};
  control::control_channel<control_transport> channel{transport};
  control::exchange<control_transport> exchange{channel};
  network_consensus consensus{*oob};
  std::unique_ptr<data_plane> data;  // Null in a group of one, and after a failure.
  std::uint64_t splits = 0;          // How often the group has been split.

  struct packet_count {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
  };

  std::unique_ptr<tcp_packets> own_packets;  // Null if the data plane carries the packets.
  packet_link* packets = nullptr;
  std::vector<packet_count> packet_counts{static_cast<std::size_t>(oob->size())};

 private:
  /// A dying process closes its connections one by one, so this rank may hear of the death from
  /// another before it sees it. A message to the dying rank would then turn the close into a reset,
  /// which does not prove the death to a quorum.
  [[gnu::cold]] void await_end_of(int lost) {
    if (lost < 0 || lost >= oob->size() || lost == oob->rank()) {
      return;
    }
    const clock::time_point deadline = clock::now() + std::chrono::milliseconds(200);
    while (!oob->has_ended(lost) && !oob->has_sent_close(lost) && clock::now() < deadline) {
      oob->sleep(std::chrono::milliseconds(10));
    }
  }

  /// Runs a step of a transfer. If that throws, the data plane stops before the exception frees
  /// memory that it is using.
  void or_abandon(function_ref<void()> step) try { step(); } catch (...) {
    data.reset();
    throw;
  }

  void wait_for_data() {
    // A rank that sleeps in the middle of a transfer leaves the link idle until it has woken. So it
    // polls for this long, and yields, because the kernel may need the core to move the data.
    constexpr seconds polling_time(2e-3);
    const auto pause = [&](seconds waited) {
      if (waited < polling_time && !data->works_in_background()) {
        ::sched_yield();
        return;
      }
      descriptors_.clear();
      const seconds limit = data->prepare_to_sleep(descriptors_);
      rest(std::min(limit, watch->longest_sleep()), data->first_error(),
           [&](std::vector<pollfd>& sockets) { sockets = descriptors_; });
    };
    watch->wait_slowly([&] { return data->try_finish_oldest(); }, pause,
                       [&] { return data->awaited(); });
  }

  /// Throws if a rank is lost, and otherwise sleeps. `broken` is a connection that the wait needs.
  void rest(seconds limit, const std::optional<connection_error>& broken,
            function_ref<void(std::vector<pollfd>&)> list_sockets) {
    check_peers();
    channel.answer_probe();
    if (broken) {
      check_present(std::span(&broken->rank, 1));
      fail_if_broken_for_long(broken);
    }
    if (limit > seconds::zero()) {
      oob->sleep(limit, list_sockets);
    }
  }

  /// The out-of-band connection usually gives a better reason, so it gets some time.
  void fail_if_broken_for_long(const std::optional<connection_error>& broken) {
    if (!broken) {
      return;
    }
    if (broken->rank != std::exchange(broken_rank_, broken->rank)) {
      broken_since_ = clock::now();
    }
    if (clock::now() - broken_since_ > shutdown_grace) {
      raise_peer_error(broken->rank, {"rank ", channel.rank(), " lost its connection to rank ",
                                      broken->rank, ": ", broken->what});
    }
  }

  int broken_rank_ = -1;
  clock::time_point broken_since_{};

  // These are kept for their capacity.
  std::vector<const_bytes> remote_sends_;
  std::vector<mutable_bytes> remote_receives_;
  std::vector<pollfd> descriptors_;
};

}  // namespace hvcore::detail::network
