// Short messages between any two ranks: all that the control exchange needs of a network.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include <hvcore/support/bytes.hpp>

namespace hvcore::detail::mesh {

enum class letter_kind : std::uint8_t { control = 1, notice, goodbye };

struct letter {
  letter_kind kind;
  int sender;
  const_bytes body;  ///< Valid until the wire is asked for another.
};

/// None of these blocks. A goodbye that it delivers comes behind all else from that rank.
template <class W>
concept wire = requires(W w, int rank, letter_kind kind, const_bytes body) {
  { w.rank() } -> std::same_as<int>;
  { w.size() } -> std::same_as<int>;

  // Copies the body.
  w.send(rank, kind, body);

  // Whether every control letter would arrive even if this rank did nothing more.
  { w.has_dispatched() } -> std::same_as<bool>;

  // The next letter from one rank, and the next notice from any.
  { w.receive(rank) } -> std::same_as<std::optional<letter>>;
  { w.receive_notice() } -> std::same_as<std::optional<letter>>;

  // Whether a control letter waits. It may say yes for another kind.
  { w.has_mail() } -> std::same_as<bool>;
};

}  // namespace hvcore::detail::mesh
