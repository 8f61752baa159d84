// Fuzzes what arrives on hvcore's own sockets: the hello, the steps of a rendezvous, and the
// messages of a recovery. All connections are on loopback.
#pragma once

#include <sys/socket.h>

#include <string>

#include <hvcore/detail/bootstrap/root_search.hpp>
#include <hvcore/detail/recovery/network_consensus.hpp>

#include "fuzz/input.hpp"
#include "support/scoped_environment.hpp"

namespace fuzz {

using hvcore::detail::ip_address;
using hvcore::detail::tcp_connection;

inline ip_address loopback() {
  return ip_address::resolve("127.0.0.1", AI_NUMERICHOST).front();
}

inline const hvcore::watchdog& impatient_watchdog() {
  static const hvcore::watchdog watch(
      {.start_timeout = hvcore::seconds(0.01), .log_level = hvcore::log_level::off});
  return watch;
}

/// Sends records and raw bytes from the fuzzer, and then the end of the stream.
inline void play(input& data, tcp_connection& connection) {
  while (data.remaining_bytes() != 0) {
    const bool is_record = data.ConsumeIntegral<unsigned char>() != 0xff;
    const std::string bytes = data.ConsumeRandomLengthString();
    if (is_record) {
      connection.send(bytes);
    } else {
      ::send(connection.descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    }
  }
  ::shutdown(connection.descriptor(), SHUT_WR);
}

/// Plays a rank that connects to rank 0.
inline void connect_to_root(input& data) {
  using namespace hvcore::detail::bootstrap;
  static const job_secret secret = [] {
    const test::scoped_environment set{{"HVCORE_SECRET", "open"}};
    return job_secret();
  }();
  static bootstrap_listener listener(hvcore::detail::tcp_listener(loopback()), secret);
  tcp_connection caller(listener.address());
  if (data.ConsumeBool()) {
    caller.send(tcp_hello{.rank = data.ConsumeIntegral<signed char>(), .size = 2, .has_secret = 1}
                    .record());
  }
  play(data, caller);
  star_rendezvous<tcp_channel> star(0, 2, impatient_watchdog());
  for (int step = 0; step < 3; ++step) {
    listener.accept(0, [&](const tcp_hello& hello, tcp_connection& connection) {
      star.admit({hello.version, hello.rank, hello.size}, tcp_channel(std::move(connection)));
    });
  }
  star.poll();
}

/// Plays rank 0 in a rendezvous or in a recovery.
inline void answer_as_root(input& data, bool is_recovery) {
  using namespace hvcore::detail;
  static const tcp_listener listener(loopback());
  const hvcore::watchdog& watch = impatient_watchdog();
  if (is_recovery) {
    bootstrap::bootstrap_listener unused;
    control::oob_connections oob({.rank = 1, .addresses = {listener.own_address(), loopback()}},
                                 unused, watch, [] {});
    tcp_connection root = listener.accept();
    play(data, root);
    network_consensus consensus(oob);
    consensus.decide(true, {}, watch);
    consensus.decide(true, {}, watch);
    return;
  }
  bootstrap::star_rendezvous<bootstrap::tcp_channel> star(1, 2, watch);
  star.channel_to(0) = bootstrap::tcp_channel(tcp_connection(listener.own_address()));
  tcp_connection root = listener.accept();
  play(data, root);
  allow_errors([&] { star.poll(); });
  static_cast<void>(record_reader(star.body_from(0)).read_value<ip_address>().describe());
}

inline void sockets(input& data) {
  const int role = data.ConsumeIntegralInRange(0, 2);
  allow_errors([&] { role == 0 ? connect_to_root(data) : answer_as_root(data, role == 1); });
}

}  // namespace fuzz
