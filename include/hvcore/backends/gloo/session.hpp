#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/backends/gloo/wire.hpp>
#include <hvcore/backends/mesh/exchange.hpp>
#include <hvcore/backends/network/agreement.hpp>

namespace hvcore::detail::over_gloo {

/// All that a rank holds of a group on Gloo.
struct session {
  explicit session(std::unique_ptr<network::lifelines> made) : lines(std::move(made)) {}

  /// Throws if a rank has died or given up.
  void check_peers() {
    mail.check_notices();
    lines->check_none_lost();
  }

  /// For a wait that needs every rank.
  void check_all_present() {
    check_peers();
    for (const int rank : lines->others()) {
      if (lines->has_said_goodbye(rank)) {
        mail.raise_departure_of(rank);
      }
    }
  }

  /// One sleep within a wait. Throws if the wait can never end.
  void rest(seconds limit) {
    check_peers();
    mail.answer_roll_call();
    const std::optional<breakage> broken = line.broken(control.awaited_partner());
    if (broken && lines->has_said_goodbye(broken->rank)) {
      mail.raise_departure_of(broken->rank);
    }
    // The lifeline usually knows why, and gets a moment to say.
    if (broken && clock::now() - broken->when > parting_grace) {
      raise_peer_error(broken->rank, {"rank ", mail.rank(), " lost its connection to rank ",
                                      broken->rank, ": ", broken->what});
    }
    lines->sleep(limit);
  }

  void start_alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives) {
    const auto self = static_cast<std::size_t>(mail.rank());
    const discarded_sigpipe while_gloo_writes;
    // Receives go first, since a rank sends only once it has heard of the receive.
    for (std::size_t distance = 1; distance < sends.size(); ++distance) {
      if (const std::size_t from = (self + sends.size() - distance) % sends.size();
          !receives[from].empty()) {
        line.carrier().receive(static_cast<int>(from), slot::data, receives[from]);
      }
    }
    for (std::size_t distance = 1; distance < sends.size(); ++distance) {
      if (const std::size_t to = (self + distance) % sends.size(); !sends[to].empty()) {
        line.carrier().send(static_cast<int>(to), slot::data, sends[to]);
      }
    }
    transfers.push_back(line.carrier().dispatch());
    copy_bytes(receives[self].data(), sends[self].data(), receives[self].size());
  }

  void finish_alltoall(const watchdog& watch) {
    try {
      watch.wait_slowly([&] { return line.carrier().has_finished(transfers.front()); },
                        [&](seconds) { rest(watch.longest_sleep()); },
                        [&] { return line.carrier().awaited(); });
    } catch (...) {
      line.close();  // Before the exception can free memory that Gloo is using.
      throw;
    }
    transfers.pop_front();
    mail.finish_step();
  }

  void leave(const failure* notice) {
    control.leave(notice, mail.others());
    line.close();
  }

  std::mutex mutex;  // Between the driver and check_peers().
  std::unique_ptr<network::lifelines> lines;
  wire line{*lines};
  mesh::post<wire> mail{line};
  mesh::exchange<wire> control{mail};
  network::agreement recovery{*lines};
  std::deque<std::uint64_t> transfers;  // Those under way, as the courier's batches.
};

}  // namespace hvcore::detail::over_gloo
