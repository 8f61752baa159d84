// Carries the control plane's messages over MPI point-to-point calls.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/mpi/deferred_comm_free.hpp>
#include <hvcore/detail/backends/mpi/owned_message.hpp>
#include <hvcore/detail/backends/mpi/runtime.hpp>
#include <hvcore/detail/control/message_transport.hpp>
#include <hvcore/detail/os/spin.hpp>

namespace hvcore::detail::mpi {

/// A control::message_transport on an MPI communicator of its own. The kind of a message is its MPI
/// tag.
class control_transport {
  using control_message = control::control_message;
  using message_kind = control::message_kind;

 public:
  explicit control_transport(comm_handle comm) : comm_(std::move(comm)), rank_(comm_.rank()) {
    counts_.sent.resize(static_cast<std::size_t>(comm_.size()));
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(counts_.sent.size()); }

  void send(int rank, message_kind kind, const_bytes body) {
    owned_message& message =
        kind == message_kind::exchange ? next_exchange_message() : next_untracked_message();
    message.bytes().assign(body.begin(), body.end());
    ++counts_.sent[static_cast<std::size_t>(rank)];
    message.send(rank, static_cast<int>(kind), comm_.get());
  }

  /// MPI moves a long message only while its sender polls, so an exchange has to wait for this.
  bool sends_are_complete() {
    while (in_flight_ != 0 && outgoing_[in_flight_ - 1].is_done()) {
      --in_flight_;
    }
    return in_flight_ == 0;
  }

  /// An exchange message may take several calls to receive. Until it is returned, every call must
  /// name the same rank.
  std::optional<control_message> receive(int rank) {
    if (!is_receiving_) {
      // Matching any tag keeps a partner's last exchange message ahead of its close message.
      std::optional<matched_message> next = match(rank, MPI_ANY_TAG);
      if (!next || next->status.MPI_TAG != static_cast<int>(message_kind::exchange)) {
        return next ? receive_short(*next) : std::nullopt;
      }
      incoming_.receive(*next);
    }
    is_receiving_ = !incoming_.is_done();
    if (is_receiving_) {
      return std::nullopt;
    }
    return control_message{message_kind::exchange, rank, incoming_.bytes()};
  }

  std::optional<control_message> receive_status() {
    std::optional<matched_message> next =
        match(MPI_ANY_SOURCE, static_cast<int>(message_kind::status));
    return next ? receive_short(*next) : std::nullopt;
  }

  [[nodiscard]] bool has_incoming() const {
    int found = 0;
    check(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_.get(), &found, MPI_STATUS_IGNORE),
          "MPI_Iprobe");
    return found != 0;
  }

  /// Hands the communicator to deferred_comm_free, and does not wait for the other ranks.
  /// MPI_Finalize will wait for them, for at most `timeout`. No other call may follow.
  [[gnu::cold]] void close(seconds timeout) {
    counts_.unfinished.push_back(std::move(incoming_));
    std::ranges::move(outgoing_, std::back_inserter(counts_.unfinished));
    deferred_free_.adopt(std::move(comm_), std::move(counts_), timeout);
  }

 private:
  [[nodiscard]] std::optional<matched_message> match(int source, int tag) {
    std::optional<matched_message> next = try_match(comm_.get(), source, tag);
    counts_.received += next ? 1 : 0;
    return next;
  }

  /// Receives a status message or a close message. These are short enough to be sent eagerly, so
  /// the bytes should be there already. If they still do not arrive, the message is dropped.
  [[gnu::cold]] std::optional<control_message> receive_short(matched_message& next) {
    owned_message& message = next_untracked_message();
    message.receive(next);
    const spin_policy briefly{.budget = std::chrono::milliseconds(100), .yields = true};
    if (!spin_until(briefly, [&] { return message.is_done(); })) {
      return std::nullopt;
    }
    return control_message{static_cast<message_kind>(next.status.MPI_TAG), next.status.MPI_SOURCE,
                           message.bytes()};
  }

  /// Exchange messages reuse their buffers, so that a steady step allocates nothing.
  owned_message& next_exchange_message() {
    if (in_flight_ == outgoing_.size()) {
      outgoing_.emplace_back();
    }
    return outgoing_[in_flight_++];
  }

  /// Returns a message that sends_are_complete() does not wait for. The reference is valid until
  /// the next call.
  owned_message& next_untracked_message() {
    std::vector<owned_message>& messages = counts_.unfinished;
    if (messages.size() == messages.capacity()) {
      std::erase_if(messages, [](owned_message& each) { return each.is_done(); });
    }
    return messages.emplace_back();
  }

  deferred_comm_free& deferred_free_ = deferred_comm_free::instance();
  comm_handle comm_;
  int rank_;
  message_counts counts_;
  std::vector<owned_message> outgoing_;  // The first `in_flight_` of these may be unfinished.
  std::size_t in_flight_ = 0;
  owned_message incoming_;
  bool is_receiving_ = false;
};

}  // namespace hvcore::detail::mpi
