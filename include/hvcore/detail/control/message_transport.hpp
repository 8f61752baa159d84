// What the control plane needs from a network: short messages between any two ranks. The MPI
// backend provides one message_transport, and the network backends share another.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail::control {

enum class message_kind : std::uint8_t {
  /// One step of the control exchange, sent to the partner of that step.
  exchange = 1,
  /// An abort message or an answer to a liveness probe. Any rank may send one at any time.
  status = 2,
  /// The last message of a rank whose communicator has ended.
  close = 3,
};

struct control_message {
  message_kind kind;
  int sender;
  const_bytes body;  ///< Valid until the transport is asked for another message.
};

/// Sends and receives control messages. None of its operations blocks. If it delivers a close
/// message, it does so after all other messages from that rank.
template <class T>
concept message_transport = requires(T transport, int rank, message_kind kind, const_bytes body) {
  { transport.rank() } -> std::same_as<int>;
  { transport.size() } -> std::same_as<int>;

  // Starts to send a copy of `body` to `rank`.
  transport.send(rank, kind, body);

  // Returns whether every exchange message that was sent would arrive even if this rank made no
  // further call.
  { transport.sends_are_complete() } -> std::same_as<bool>;

  // Returns the next message from `rank`, if one has arrived.
  { transport.receive(rank) } -> std::same_as<std::optional<control_message>>;

  // Returns the next status message from any rank, if one has arrived.
  { transport.receive_status() } -> std::same_as<std::optional<control_message>>;

  // Returns true if an exchange message is waiting. It may also do so for another kind.
  { transport.has_incoming() } -> std::same_as<bool>;
};

}  // namespace hvcore::detail::control
