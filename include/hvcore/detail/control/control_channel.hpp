// The protocol of the control plane on a network, apart from the exchange algorithm: how ranks
// report a failure, announce that they leave, and find out who is holding up an operation.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <hvcore/detail/control/liveness_probe.hpp>
#include <hvcore/detail/control/message_transport.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/support/record.hpp>

namespace hvcore::detail::control {

/// How long the other ranks get to answer a liveness probe.
inline constexpr std::chrono::milliseconds probe_duration{200};

/// Carries exchange messages between partners, and the rare status messages that go to every rank.
///
/// All ranks number their operations alike, counting one for each control exchange and each
/// transfer. A rank that fails sends an abort message with the number of its current operation.
/// Earlier operations, which that rank has done its part in, still complete on the other ranks.
template <message_transport Transport>
class control_channel {
 public:
  explicit control_channel(Transport& transport)
      : transport_(transport), rank_(transport.rank()), probe_(transport.size()) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return probe_.size(); }

  [[nodiscard]] std::vector<int> other_ranks() const {
    std::vector<int> ranks(static_cast<std::size_t>(size()));
    std::iota(ranks.begin(), ranks.end(), 0);
    std::erase(ranks, rank_);
    return ranks;
  }

  /// Must be called at the end of every control exchange and every transfer.
  void finish_operation() {
    if (probe_.latest().operation == operation_) {
      // Other ranks may still be stalled in this operation, and must not blame this rank.
      send_answer(liveness_probe::final_answer(operation_));
    }
    ++operation_;
  }

  void send(const_bytes message, int partner) {
    transport_.send(partner, message_kind::exchange, message);
  }

  [[nodiscard]] bool sends_are_complete() { return transport_.sends_are_complete(); }

  /// Returns true if an exchange message is waiting, or if a rank has left.
  [[nodiscard]] bool has_incoming() { return transport_.has_incoming() || !departed_.empty(); }

  /// Returns the next exchange message from `partner`, if it has arrived. Throws if `partner` has
  /// left without sending it.
  std::optional<const_bytes> try_receive(int partner) {
    while (const std::optional<control_message> next = transport_.receive(partner)) {
      if (next->kind == message_kind::exchange) {
        return next->body;
      }
      handle(*next);
    }
    if (std::ranges::find(departed_, partner) != departed_.end()) {
      raise_departure_of(partner);
    }
    return std::nullopt;
  }

  /// Throws the error for needing `rank` after it has sent its close message. If a rank has
  /// aborted, its reason is thrown instead.
  [[noreturn, gnu::cold]] void raise_departure_of(int rank) {
    check_for_abort();
    abort_cause_.value_or(rank_left(rank)).raise();
  }

  /// Handles the status messages that have arrived, and throws if a rank has aborted the current
  /// operation or an earlier one.
  void check_for_abort() {
    while (const std::optional<control_message> next = transport_.receive_status()) {
      handle(*next);
    }
    if (abort_cause_ && aborted_operation_ <= operation_) {
      abort_cause_->raise();
    }
  }

  /// Answers the latest liveness probe, unless this rank already has. Every wait must call this.
  void answer_probe() {
    if (!probe_.has_answered(rank_, probe_.latest())) {
      send_answer(probe_.latest());
    }
  }

  /// Returns the ranks that are holding up the current operation, and never blocks.
  ///
  /// The first call in an operation starts a liveness probe. The list is empty until that probe has
  /// run for probe_duration, and from then on holds the ranks that have not answered. If all have
  /// answered, the probe is repeated. A probe costs a message from each rank to every other, so
  /// call this only during a stall.
  [[gnu::cold]] std::vector<int> absent_ranks(clock::time_point now = clock::now()) {
    // MPI may need several polls to deliver a message that has already reached this host.
    constexpr int polls = 8;
    for (int poll = 0; poll < polls; ++poll) {
      check_for_abort();
    }
    std::vector<int> absent;
    if (own_probe_.operation != operation_) {
      start_probe(now);
    } else if (now >= own_probe_.deadline) {
      absent = probe_.absent_from(own_probe_.id);
      if (absent.empty()) {
        start_probe(now);
      }
    }
    answer_probe();
    return absent;
  }

  /// Polls absent_ranks() for the length of one probe. This is for a caller that is blocked anyway,
  /// and needs the ranks for an error message.
  [[gnu::cold]] std::vector<int> wait_for_absent_ranks() {
    const clock::time_point start = clock::now();
    for (clock::time_point now = start;; now = clock::now()) {
      std::vector<int> absent = absent_ranks(now);
      if (!absent.empty() || now - start >= probe_duration) {
        return absent;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  /// Sends an abort message to the other ranks unless `cause` is null, and then a close message to
  /// `partners`. No other call may follow.
  [[gnu::cold]] void leave(const failure* cause, const std::vector<int>& partners) {
    if (cause != nullptr) {
      // If another rank aborted first, it has told everyone. The partners are still told again,
      // since this rank's close message might otherwise reach them before the reason does.
      send_status(abort_cause_ ? partners : other_ranks(), {.operation = operation_},
                  failure_record(*cause, longest_abort_text));
    }
    for (const int partner : partners) {
      transport_.send(partner, message_kind::close, {});
    }
  }

 private:
  /// The probe whose result absent_ranks() returns.
  struct started_probe {
    std::uint64_t operation = 0;  // Operations count from 1, so 0 means that there is none.
    liveness_probe::id id{};
    clock::time_point deadline{};
  };

  /// An abort message must be short enough for MPI to send eagerly, because its sender may be gone
  /// by the time that it is received.
  static constexpr std::size_t longest_abort_text = 3000;

  void start_probe(clock::time_point now) {
    own_probe_ = {operation_, probe_.start(operation_), now + probe_duration};
  }

  /// Handles a close message or a status message. A status message starts with a probe's id. If
  /// nothing follows, it is an answer to that probe. Otherwise it is an abort message: the id holds
  /// the aborted operation, and the failure follows.
  [[gnu::cold]] void handle(const control_message& message) {
    if (message.kind == message_kind::close) {
      departed_.push_back(message.sender);
      return;
    }
    record_reader record(text_in(message.body));
    const auto id = record.read_value<liveness_probe::id>();
    if (record.empty()) {
      probe_.note_answer(message.sender, id);
    } else if (!abort_cause_ || id.operation < aborted_operation_) {
      abort_cause_ = read_failure(record);
      aborted_operation_ = id.operation;
    }
  }

  [[gnu::cold]] void send_answer(liveness_probe::id id) {
    probe_.note_answer(rank_, id);
    send_status(other_ranks(), id, {});
  }

  [[gnu::cold]] void send_status(const std::vector<int>& ranks, liveness_probe::id id,
                                 std::string_view body) {
    std::string record;
    write_value(record, id);
    record += body;
    for (const int rank : ranks) {
      transport_.send(rank, message_kind::status, bytes_in(record));
    }
  }

  Transport& transport_;
  int rank_;
  std::uint64_t operation_ = 1;
  liveness_probe probe_;
  started_probe own_probe_;
  std::optional<failure> abort_cause_;  // From the abort message with the earliest operation.
  std::uint64_t aborted_operation_ = 0;
  std::vector<int> departed_;  // The ranks whose close messages have arrived.
};

}  // namespace hvcore::detail::control
