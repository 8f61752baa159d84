// Tests the TCP connections that carry exchange messages and small transfers.

#include <cstddef>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/network/direct_connections.hpp>

#include "hosts/support.hpp"

using namespace test;
using namespace hvcore::detail;

namespace {

/// Returns the two ends of a connection. `early` is sent while it still carries records.
std::pair<tcp_stream, tcp_stream> connected_streams(const std::string& early) {
  const tcp_listener listener(ip_address::resolve("127.0.0.1")[0]);
  tcp_connection caller(listener.own_address());
  tcp_connection accepted;
  await([&] { return static_cast<bool>(accepted = listener.accept()); });
  accepted.send("hello");
  tcp_stream sender(std::move(accepted));
  sender.send_message(bytes_in(early));
  await([&] { return caller.receive().has_value(); });
  return {std::move(sender), tcp_stream(std::move(caller))};
}

}  // namespace

TEST_CASE("a stream keeps messages and plain bytes in order, whatever the socket accepts") {
  auto ends = connected_streams("first");
  tcp_stream& sender = ends.first;
  tcp_stream& receiver = ends.second;
  const auto next_message = [&] {
    std::optional<hvcore::const_bytes> body;
    await([&] {
      sender.flush();
      return (body = receiver.receive_message(1 << 30)).has_value();
    });
    return std::string(text_in(body.value_or(hvcore::const_bytes())));
  };
  std::string large(16 << 20, 0);
  std::iota(large.begin(), large.end(), 0);
  for (const std::string& message : {large, std::string(), std::string("last")}) {
    sender.send_message(bytes_in(message));
  }
  CHECK(sender.has_unsent());
  CHECK(next_message() == "first");
  CHECK((next_message() == large));
  CHECK(next_message().empty());
  CHECK(sender.send_some(bytes_in("plain")).empty());
  sender.shut_down();
  CHECK(next_message() == "last");

  std::string plain(6, '.');
  hvcore::mutable_bytes rest = std::as_writable_bytes(std::span(plain));
  await([&] {
    rest = receiver.receive_some(rest);
    return receiver.read_error() == EPIPE;
  });
  CHECK(plain == "plain.");
}

TEST_CASE("a stream refuses a message that is too long") {
  auto ends = connected_streams("too long");
  await([&] { return ends.second.receive_message(7) || ends.second.read_error() != 0; });
  CHECK(ends.second.read_error() == EPROTO);
}

TEST_CASE("a group that is too large for a full mesh connects the partners of its exchanges") {
  constexpr int size = network::direct_connections::largest_full_mesh + 2;
  const std::string address = free_address();
  run_processes(size, [&](int rank) {
    // The leaders of these three hosts are no partners in an exchange of all ranks.
    hvcore::gloo_backend cross(at_address(address, rank, size));
    hvcore::communicator comm(hierarchy(std::move(cross), {.domain = rank / 7}));
    expect_to_work(comm);
  });
}
