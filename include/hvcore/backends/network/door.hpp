#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/platform/local_socket.hpp>
#include <hvcore/platform/tcp.hpp>
#include <hvcore/version.hpp>

namespace hvcore::detail::network {

/// The first record on every connection. Its layout is the same in every version.
struct hello {
  static constexpr std::uint64_t hvcore = 0x2165726f63766889;

  std::uint64_t magic = hvcore;
  std::uint64_t key = 0;  ///< Tells one group from another. It is no secret.
  std::int32_t version = protocol_version;
  std::int32_t rank = 0;
  std::int32_t size = 0;
  std::int32_t unused = 0;

  [[nodiscard]] std::string_view record() const { return text_in(bytes_of(*this)); }
};

/// A listening socket that lets in only those who say hello with its key. It is open only while a
/// group forms.
class door {
 public:
  /// The answer to a hello with another key.
  static constexpr std::string_view wrong_key = "hvcore: another job";

  door() = default;
  explicit door(const ip_address& at) : listener_(at) {}

  [[nodiscard]] ip_address address() const { return listener_.own_address(); }
  [[nodiscard]] std::size_t turned_away() const { return turned_away_; }

  /// Calls `welcome(hello, tcp_connection)` for each who has come.
  template <class Welcome>
  void admit(std::uint64_t key, Welcome welcome) {
    for (std::size_t count = 0; count < most_unknown / 2; ++count) {
      tcp_connection caller = listener_.accept();
      if (!caller) {
        break;
      }
      unknown_.push_back(std::move(caller));
    }
    for (tcp_connection& caller : unknown_) {
      const std::optional<std::string> said = caller.receive(sizeof(hello));
      const bool is_whole = said && said->size() == sizeof(hello);
      const hello greeting = is_whole ? load_unaligned<hello>(bytes_in(*said).data()) : hello{0};
      if (greeting.magic == hello::hvcore && greeting.key == key) {
        welcome(greeting, std::exchange(caller, {}));
      } else if (said || caller.has_ended()) {
        caller.send(greeting.magic == hello::hvcore ? wrong_key : "");
        caller = {};
        ++turned_away_;
      }
    }
    std::erase_if(unknown_, [](const tcp_connection& caller) { return !caller; });
    for (; unknown_.size() > most_unknown; ++turned_away_) {
      unknown_.pop_front();
    }
  }

  void list_sockets(lean_vector<pollfd>& sockets) const {
    sockets.push_back(listener_.readable());
    for (const tcp_connection& caller : unknown_) {
      sockets.push_back(caller.readable());
    }
  }

 private:
  /// Silent callers must not use up the descriptors.
  static constexpr std::size_t most_unknown = 256;

  tcp_listener listener_;
  std::deque<tcp_connection> unknown_;
  std::size_t turned_away_ = 0;
};

}  // namespace hvcore::detail::network
