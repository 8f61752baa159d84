// Sends the packets of a message_channel through a library with tagged sends and receives, such as
// MPI or UCX.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <hvcore/detail/support/buffer.hpp>
#include <hvcore/message_channel.hpp>

namespace hvcore::detail::control {

/// The first part of a packet has one tag, and the rest of its body has the other.
enum class packet_tag : std::uint8_t { start, rest };

/// Non-blocking sends and receives that match in order, by sender and tag.
template <class L>
concept tagged_library = requires(L library, int rank, packet_tag tag, const_bytes from,
                                  mutable_bytes to, typename L::request& request) {
  { library.send(rank, tag, from) } -> std::same_as<typename L::request>;

  // Receives the next `start` from any rank. It may be shorter than `to`.
  { library.receive_start(to) } -> std::same_as<typename L::request>;
  { library.receive_rest(rank, to) } -> std::same_as<typename L::request>;

  // Makes progress, and returns whether the request has ended. If so, it has been freed.
  { library.test(request) } -> std::same_as<bool>;
};

/// The sizes must be equal on all ranks.
struct tagged_sizes {
  std::size_t start;        ///< The longest message that the library sends without a handshake.
  std::size_t eager_limit;  ///< See message_channel.
};

/// Implements the non-blocking operations of a message_channel.
///
/// A body within the eager limit is copied first. The library therefore holds the
/// caller's memory only when both ranks have agreed on the message. That matters because MPI cannot
/// cancel a send.
template <tagged_library Library>
class tagged_packets {
 public:
  using request = typename Library::request;

  /// One direction of the traffic with one rank.
  struct transfer {
    bool is_open = false;
    bool uses_callers_memory = false;
    std::vector<request> requests;  ///< Those that have not ended, newest first.
    scratch_buffer copy;
  };

  struct peer {
    transfer outgoing;
    transfer incoming;
    bool has_closed = false;  ///< It has sent a start without a header.
  };

  tagged_packets(Library& library, int rank, int ranks, const tagged_sizes& sizes)
      : library_(library), rank_(rank), sizes_(sizes), peers_(static_cast<std::size_t>(ranks)) {}

  [[nodiscard]] std::size_t eager_limit() const { return sizes_.eager_limit; }
  [[nodiscard]] std::vector<peer>& peers() { return peers_; }

  /// Returns the receive that is waiting for the next packet, or null.
  [[nodiscard]] request* open_start() { return start_state_ == stage::posted ? &start_ : nullptr; }

  [[nodiscard]] scratch_buffer& start_buffer() { return start_bytes_; }

  /// A start without a header tells the receiver that no more packets will follow.
  struct frame {
    std::int32_t sender = 0;
    std::uint32_t header_size = 0;
  };

  packet_status try_send(int rank, const_bytes header, const_bytes body) {
    transfer& out = peers_[static_cast<std::size_t>(rank)].outgoing;
    const bool is_new = !out.is_open;
    if (is_new) {
      start_sends(rank, out, header, body);
    }
    const packet_status status = advance(out, is_new);
    if (status == packet_status::complete) {
      out.copy.release_beyond(most_kept / peers_.size());
    }
    return status;
  }

  packet_start poll() {
    if (start_state_ == stage::unposted) {
      start_ = library_.receive_start({start_bytes_.reserve(start_size()), start_size()});
      start_state_ = stage::posted;
    }
    if (start_state_ == stage::posted && !library_.test(start_)) {
      return {};
    }
    start_state_ = stage::arrived;
    const std::byte* const bytes = start_bytes_.reserve(0);
    const auto first = load_unaligned<frame>(bytes);
    peer& from = peers_.at(static_cast<std::size_t>(first.sender));
    if (from.incoming.is_open) {
      return {};  // The sender has sent all of that body, so this start has to wait only briefly.
    }
    if (first.header_size == 0) {
      from.has_closed = true;
      start_state_ = stage::unposted;
      return {};
    }
    return {first.sender, {bytes + sizeof(frame), first.header_size}};
  }

  packet_status try_receive(int rank, mutable_bytes body) {
    transfer& in = peers_[static_cast<std::size_t>(rank)].incoming;
    const bool is_new = !in.is_open;
    if (is_new) {
      start_receives(rank, in, body);
    }
    return advance(in, is_new);
  }

 private:
  enum class stage : std::uint8_t { unposted, posted, arrived };

  /// The copies for all peers together keep at most this much memory between packets.
  static constexpr std::size_t most_kept = std::size_t{16} << 20;

  [[nodiscard]] std::size_t start_size() const {
    return std::max(sizes_.start, sizeof(frame) + max_packet_header);
  }

  [[nodiscard]] bool is_copied(const_bytes body) const { return body.size() <= sizes_.eager_limit; }

  /// Says how a body is divided among the library's messages.
  struct division {
    std::size_t first;  ///< This many bytes travel in the start of the packet.
    std::size_t step;   ///< Each further message has at most this many.
  };

  /// Up to three messages without a handshake are faster than one with it. More are slower, because
  /// the library copies each on arrival.
  [[nodiscard]] division divide(std::size_t header_size, const_bytes body) const {
    const std::size_t room = start_size() - sizeof(frame) - header_size;
    if (is_copied(body) && body.size() <= 3 * room) {
      return {.first = std::min(body.size(), room), .step = room};
    }
    // A long start would only delay the handshake. The length of a message must fit in an int.
    return {.first = 0, .step = std::size_t{1} << 30};
  }

  void start_sends(int rank, transfer& out, const_bytes header, const_bytes body) {
    out.is_open = true;
    out.uses_callers_memory = !is_copied(body);
    const std::size_t body_offset = sizeof(frame) + header.size();
    std::byte* const copy = out.copy.reserve(body_offset + (is_copied(body) ? body.size() : 0));
    const auto stable = [&](std::size_t offset, std::size_t most) {
      const const_bytes part = window(body, offset, most);
      if (!is_copied(body)) {
        return part;
      }
      copy_bytes(copy + body_offset + offset, part.data(), part.size());
      return const_bytes(copy + body_offset + offset, part.size());
    };
    store_unaligned(copy, frame{rank_, static_cast<std::uint32_t>(header.size())});
    copy_bytes(copy + sizeof(frame), header.data(), header.size());
    const auto [first, step] = divide(header.size(), body);
    stable(0, first);
    out.requests.reserve(2 + body.size() / step);  // A request must never be lost.
    out.requests.push_back(library_.send(rank, packet_tag::start, {copy, body_offset + first}));
    for (std::size_t offset = first; offset < body.size(); offset += step) {
      out.requests.push_back(library_.send(rank, packet_tag::rest, stable(offset, step)));
    }
    std::ranges::reverse(out.requests);
  }

  void start_receives(int rank, transfer& in, mutable_bytes body) {
    in.is_open = true;
    in.uses_callers_memory = true;
    start_state_ = stage::unposted;
    const std::byte* const start = start_bytes_.reserve(0);
    const std::size_t header_size = load_unaligned<frame>(start).header_size;
    const auto [first, step] = divide(header_size, body);
    in.requests.reserve(first == body.size() ? 0 : 1 + body.size() / step);
    for (std::size_t offset = first; offset < body.size(); offset += step) {
      in.requests.push_back(library_.receive_rest(rank, window(body, offset, step)));
    }
    std::ranges::reverse(in.requests);
    copy_bytes(body.data(), start + sizeof(frame) + header_size, first);
  }

  packet_status advance(transfer& open, bool has_moved) {
    while (!open.requests.empty() && library_.test(open.requests.back())) {
      open.requests.pop_back();
      has_moved = true;
    }
    open.is_open = !open.requests.empty();
    if (!open.is_open) {
      return packet_status::complete;
    }
    return has_moved ? packet_status::partial : packet_status::blocked;
  }

  Library& library_;
  int rank_;
  tagged_sizes sizes_;
  std::vector<peer> peers_;
  stage start_state_ = stage::unposted;
  request start_{};
  scratch_buffer start_bytes_;
};

}  // namespace hvcore::detail::control
