// Fuzzes the control plane: the messages of negotiation, and status and close messages.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

#include <hvcore/detail/control/exchange.hpp>
#include <hvcore/detail/negotiation/negotiator.hpp>

#include "fuzz/input.hpp"

namespace fuzz {

/// A message_transport on which all that arrives comes from the fuzzer.
class fuzzed_transport {
  using message_kind = hvcore::detail::control::message_kind;
  using control_message = hvcore::detail::control::control_message;

 public:
  explicit fuzzed_transport(input& data) : data_(data), rank_(data.ConsumeIntegralInRange(0, 2)) {}

  [[nodiscard]] int rank() const { return rank_; }
  static int size() { return 3; }
  static bool sends_are_complete() { return true; }
  static bool has_incoming() { return false; }

  void send(int /*rank*/, message_kind kind, hvcore::const_bytes body) {
    if (kind == message_kind::exchange) {
      last_sent_.assign(body.begin(), body.end());
    }
  }

  std::optional<control_message> receive(int rank) {
    constexpr std::array kinds{message_kind::exchange, message_kind::exchange,
                               message_kind::exchange, message_kind::status, message_kind::close};
    return next(data_.PickValueInArray(kinds), rank);
  }

  std::optional<control_message> receive_status() {
    const bool has_one = data_.ConsumeIntegral<unsigned char>() == 0xff;
    return has_one ? next(message_kind::status, (rank_ + 1) % size()) : std::nullopt;
  }

 private:
  /// Random bytes are rarely a valid message, so most messages are the last that this rank sent,
  /// with a few bytes changed.
  std::optional<control_message> next(message_kind kind, int sender) {
    if (data_.remaining_bytes() == 0) {
      return std::nullopt;
    }
    const auto length = data_.ConsumeIntegral<unsigned char>();
    body_ = data_.ConsumeBool() ? data_.ConsumeBytes<std::byte>(length) : last_sent_;
    for (int change = 0; change < length % 4 && !body_.empty(); ++change) {
      body_[data_.ConsumeIntegral<unsigned char>() % body_.size()] =
          std::byte{data_.ConsumeIntegral<unsigned char>()};
    }
    body_.shrink_to_fit();
    return control_message{kind, sender, body_};
  }

  input& data_;
  int rank_;
  std::vector<std::byte> last_sent_;
  std::vector<std::byte> body_;
};

/// Runs rounds on one rank of three, which makes calls and joins as the fuzzer says.
inline void run_rounds(input& data) {
  using namespace hvcore::detail;
  fuzzed_transport transport(data);
  control::control_channel channel(transport);
  control::exchange rounds(channel);
  negotiator calls(transport.rank(), fuzzed_transport::size(), 2);
  std::array<proposal, 4> proposals{};
  while (data.remaining_bytes() != 0) {
    const auto choice = data.ConsumeIntegralInRange<std::size_t>(0, proposals.size() + 1);
    if (!calls.is_joining() && choice == proposals.size()) {
      calls.join();
    } else if (!calls.is_joining() && choice < proposals.size() && proposals[choice].key == 0) {
      proposals[choice] = {.key = hashes_of(std::to_string(choice)).key, .digest = 1};
      calls.submit(proposals[choice]);
    }
    rounds.start(
        calls.compose(0, {.is_made = calls.only_call() != nullptr, .before = bytes_of(choice)}));
    const hvcore::exchange_result result = rounds.poll();
    if (result.messages.empty()) {
      return;
    }
    for (const match& found : calls.absorb(result.messages).matches) {
      if (found.local != nullptr) {
        found.local->key = 0;
      }
    }
  }
}

inline void control(input& data) {
  allow_errors([&] { run_rounds(data); });
}

}  // namespace fuzz
