// A TCP connection for a thread that polls it: no call blocks, and none allocates in a steady step.
#pragma once

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/detail/os/tcp.hpp>

namespace hvcore::detail {

/// Carries messages, which have a length, and plain bytes, which have none. Both ends must know
/// which of the two comes next.
class tcp_stream : public tcp_socket {
 public:
  using message_size = std::uint32_t;  ///< It precedes each message.

  tcp_stream() = default;

  /// Takes over an established connection that has nothing left to send.
  explicit tcp_stream(tcp_connection&& from) : tcp_socket(from.release()) {
    const const_bytes early = bytes_in(from.unread_);
    input_.assign(early.begin(), early.end());
    input_end_ = early.size();
    // With a user timeout, the kernel would end the connection to a rank that is merely slow to
    // read. So a stream has no heartbeat, and its user needs another connection that has one.
    set(SOL_SOCKET, SO_KEEPALIVE, 0);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
  }

  /// Sends as much of `bytes` as the socket accepts, and returns the rest. It must not be called
  /// while has_unsent() is true.
  const_bytes send_some(const_bytes bytes) { return bytes.subspan(write({}, bytes)); }

  /// Does the same for two runs of bytes, and returns how many the socket has accepted.
  std::size_t send_some(const_bytes first, const_bytes second) { return write(first, second); }

  /// Sends a message, and keeps for flush() a copy of what the socket does not accept.
  void send_message(const_bytes body) {
    const auto size = static_cast<message_size>(body.size());
    const const_bytes header = bytes_of(size);
    std::size_t sent = has_unsent() ? 0 : write(header, body);
    for (const const_bytes part : {header, body}) {
      const const_bytes rest = window(part, sent, part.size());
      unsent_.append(text_in(rest));
      sent -= part.size() - rest.size();
    }
  }

  [[nodiscard]] bool has_unsent() const { return !unsent_.empty(); }

  void flush() {
    if (has_unsent()) {
      unsent_.erase(0, write({}, bytes_in(unsent_)));
    }
  }

  /// Fills as much of `bytes` as has arrived, and returns the rest.
  mutable_bytes receive_some(mutable_bytes bytes) {
    const const_bytes early = window(buffered(), 0, bytes.size());
    copy_bytes(bytes.data(), early.data(), early.size());
    input_begin_ += early.size();
    const mutable_bytes rest = bytes.subspan(early.size());
    return rest.empty() ? rest : rest.subspan(read(rest));
  }

  /// Returns the next message, if all of it has arrived. It stays valid until the next call that
  /// reads. A message that is longer than `most` is an error.
  std::optional<const_bytes> receive_message(std::size_t most) {
    if (!has_buffered(sizeof(message_size))) {
      return std::nullopt;
    }
    const std::size_t size = load_unaligned<message_size>(buffered().data());
    if (size > most) {
      read_error_ = EPROTO;
    }
    if (size > most || !has_buffered(sizeof(message_size) + size)) {
      return std::nullopt;
    }
    const const_bytes body = buffered().subspan(sizeof(message_size), size);
    input_begin_ += sizeof(message_size) + size;
    return body;
  }

  /// Returns whether any input has arrived, or the input has ended.
  bool has_input() { return has_buffered(1) || read_error_ != 0; }

  /// Returns whether input has been read from the socket, but not yet been taken.
  [[nodiscard]] bool has_buffered_input() const { return !buffered().empty(); }

  /// Returns whether receive_message() would succeed without reading from the socket.
  [[nodiscard]] bool has_buffered_message() const {
    const const_bytes kept = buffered();
    return kept.size() >= sizeof(message_size) &&
           kept.size() - sizeof(message_size) >= load_unaligned<message_size>(kept.data());
  }

  /// These return the errno value that has ended one direction, or 0. EPIPE is a normal close.
  [[nodiscard]] int read_error() const { return read_error_; }
  [[nodiscard]] int write_error() const { return write_error_; }

  /// Returns whether the kernel has put all output on the network. From a false answer until the
  /// next true one, the socket counts as writable only when it has.
  bool is_flushed() {
    int size = 0;
    const bool is_done = ::ioctl(descriptor(), SIOCOUTQNSD, &size) != 0 || size == 0;
    if (std::exchange(is_flushing_, !is_done) == is_done) {
      set(IPPROTO_TCP, TCP_NOTSENT_LOWAT, is_done ? 0 : 1);
    }
    if (!is_done && read_error_ != 0 && read_error_ != EPIPE) {
      write_error_ = read_error_;  // A reset leaves the output where it is.
    }
    return is_done;
  }

  /// Returns whether the connection is open, and the other end has yet to acknowledge some output.
  [[nodiscard]] bool has_undelivered() const { return read_error_ == 0 && has_unacknowledged(); }

  void discard_input() {
    while (has_buffered(1)) {
      input_begin_ = input_end_;
    }
  }

  /// Ends the output even if a forked process still has the socket open.
  void shut_down() const { ::shutdown(descriptor(), SHUT_WR); }

 private:
  /// One read of this size takes most messages whole.
  static constexpr std::size_t least_buffer = std::size_t{64} << 10;

  [[nodiscard]] const_bytes buffered() const {
    return const_bytes(input_).subspan(input_begin_, input_end_ - input_begin_);
  }

  /// Reads once unless `wanted` bytes are in the buffer, and returns whether they are now.
  bool has_buffered(std::size_t wanted) {
    const const_bytes kept = buffered();
    if (kept.size() >= wanted) {
      return true;
    }
    if (input_begin_ != 0) {
      std::ranges::copy(kept, input_.begin());
      input_begin_ = 0;
      input_end_ = kept.size();
    }
    input_.resize(std::max({input_.size(), wanted, least_buffer}));
    input_end_ += read(mutable_bytes(input_).subspan(input_end_));
    return input_end_ >= wanted;
  }

  std::size_t read(mutable_bytes into) {
    if (read_error_ != 0) {
      return 0;
    }
    const ssize_t size = ::recv(descriptor(), into.data(), into.size(), 0);
    if (size == 0 || (size < 0 && !is_transient(errno))) {
      read_error_ = size == 0 ? EPIPE : errno;
    }
    return size > 0 ? static_cast<std::size_t>(size) : 0;
  }

  std::size_t write(const_bytes first, const_bytes second) {
    if (write_error_ != 0) {
      return 0;
    }
    // NOLINTBEGIN(*-const-cast): sendmsg only reads through these pointers.
    std::array<iovec, 2> parts{{{const_cast<std::byte*>(first.data()), first.size()},
                                {const_cast<std::byte*>(second.data()), second.size()}}};
    // NOLINTEND(*-const-cast)
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    const ssize_t size = ::sendmsg(descriptor(), &message, MSG_NOSIGNAL);
    if (size < 0 && !is_transient(errno)) {
      write_error_ = errno;
    }
    return size > 0 ? static_cast<std::size_t>(size) : 0;
  }

  std::vector<std::byte> input_;  // The bytes from input_begin_ to input_end_ are not yet taken.
  std::size_t input_begin_ = 0;
  std::size_t input_end_ = 0;
  std::string unsent_;
  int read_error_ = 0;
  int write_error_ = 0;
  bool is_flushing_ = false;
};

}  // namespace hvcore::detail
