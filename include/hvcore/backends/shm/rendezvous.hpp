// How ranks that share nothing yet come to hold one file.
//
// Rank 0 listens on an abstract socket. Each other rank connects and says hello. Once all have,
// rank 0 stops listening and offers the file; each answers that it is ready; rank 0 says go. Any
// failure on the way is passed to everyone, so all succeed or all throw the same error.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <utility>
#include <vector>

#include <hvcore/platform/local_socket.hpp>
#include <hvcore/support/bytes.hpp>
#include <hvcore/support/function_ref.hpp>
#include <hvcore/support/hash.hpp>
#include <hvcore/support/lean_vector.hpp>
#include <hvcore/version.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail::shm {

class rendezvous {
 public:
  /// `check_health` runs during waits, and throws if they have become hopeless.
  [[gnu::cold]] rendezvous(std::string_view job, int rank, int size, const watchdog& watch,
                           function_ref<void()> check_health)
      : name_(concat({"hvcore/", ::geteuid(), "/", hasher().add(job).value()})),
        rank_(rank),
        size_(size),
        watch_(watch),
        check_health_(check_health),
        peers_(rank == 0 ? static_cast<std::size_t>(size) : 1) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Rank 0 calls `create()` for the file. Then every rank calls `adopt(file)`, and returns the
  /// file once all ranks have.
  [[gnu::cold]] file_descriptor share(function_ref<file_descriptor()> create,
                                      function_ref<void(const file_descriptor&)> adopt) {
    try {
      if (rank_ == 0) {
        admit_all();
        file_ = create();
        send_all(tag::offer, {}, file_);
        adopt(file_);
        await_from_all(tag::ready);
        send_all(tag::go);
      } else {
        find_rank_zero();
        await_from_all(tag::offer);
        adopt(file_);
        send_all(tag::ready);
        await_from_all(tag::go);
      }
    } catch (...) {
      spread(failure::current());
      throw;
    }
    return std::move(file_);
  }

 private:
  enum class tag : char {
    none = 0,
    hello = 'h',
    missing = 'm',
    offer = 'o',
    ready = 'r',
    go = 'g',
    failed = 'F',
  };

  struct peer {
    local_socket socket;
    tag latest = tag::none;
  };

  static text packet(tag kind, std::string_view body) {
    text whole;
    whole += static_cast<char>(kind);
    whole += body;
    return whole;
  }

  [[gnu::cold]] void send_all(tag kind, std::string_view body = {},
                              const file_descriptor& file = {}) const {
    for (const peer& each : peers_) {
      if (each.socket) {
        each.socket.send(packet(kind, body), file);
      }
    }
  }

  [[gnu::cold]] void spread(const failure& cause) {
    const text record = failure_record(cause, local_socket::max_packet / 2);
    send_all(tag::failed, record);
    for (const local_socket& each : strangers_) {
      if (each) {
        each.send(packet(tag::failed, record));
      }
    }
  }

  /// One function for all the waits here keeps start-up code small.
  [[gnu::cold]] void wait_until(bool (rendezvous::*done)()) {
    watch_.wait_slowly([&] { return (this->*done)(); }, [&](seconds waited) { rest(waited); },
                       [&] { return absent(); });
  }

  [[gnu::cold]] void rest(seconds waited) {
    lean_vector<pollfd> sockets;
    sockets.push_back(listener_.readable());
    for (const local_socket& each : strangers_) {
      sockets.push_back(each.readable());
    }
    for (const peer& each : peers_) {
      sockets.push_back(each.socket.readable());
    }
    wait_readable(sockets, std::min(waited / 4, watch_.longest_sleep()));
    check_health_();
    // Tell those who wait with rank 0 whom they wait for, so that their reports can say.
    if (listener_ && waited >= watch_.longest_sleep()) {
      text ranks;
      for (const int rank : absent()) {
        write_value(ranks, rank);
      }
      if (ranks.size() != missing_.size()) {
        missing_ = std::move(ranks);
        send_all(tag::missing, missing_);
      }
    }
  }

  [[nodiscard, gnu::cold]] std::vector<int> absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < size_; ++rank) {
      if (is_absent(rank)) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  [[nodiscard]] bool is_absent(int rank) const {
    if (rank_ == 0) {
      return rank != 0 && peers_[static_cast<std::size_t>(rank)].latest != awaited_;
    }
    for (record_reader told(missing_); !told.empty();) {
      if (told.read_value<int>() == rank) {
        return true;
      }
    }
    return rank == 0 && !peers_.front().socket;
  }

  [[gnu::cold]] void admit_all() {
    if (size_ == 1) {
      return;
    }
    listener_ = local_socket::listen(name_);
    if (!listener_) {
      raise<usage_error>({"another rank 0 of the same job is starting on this host; two groups ",
                          "that start at once need different job names (HVCORE_JOB)"});
    }
    awaited_ = tag::hello;
    wait_until(&rendezvous::admit_some);
    // Closed before anyone can go on, so that the job's next communicator never connects to it.
    listener_ = {};
    strangers_.clear();
  }

  [[gnu::cold]] bool admit_some() {
    while (local_socket caller = listener_.accept()) {
      if (caller.is_same_user()) {
        strangers_.push_back(std::move(caller));
      }
    }
    for (std::size_t i = strangers_.size(); i-- > 0;) {
      if (local_socket::packet first; strangers_[i].receive(first)) {
        identify(strangers_[i], first.body);
        strangers_[i] = std::move(strangers_.back());
        strangers_.pop_back();
      }
    }
    return all_have_sent();
  }

  /// Takes the socket if it says hello as a rank of this group. Anything else is not hvcore.
  [[gnu::cold]] void identify(local_socket& caller, std::string_view said) {
    if (said.size() < 1 + 3 * sizeof(int) || said.front() != static_cast<char>(tag::hello)) {
      return;
    }
    record_reader hello(said.substr(1));
    const int version = hello.read_value<int>();
    const int rank = hello.read_value<int>();
    const int size = hello.read_value<int>();
    if (version != protocol_version) {
      raise<mismatch_error>({"rank ", rank, " speaks hvcore protocol ", version, " but rank 0 ",
                             protocol_version, "; build all ranks with the same hvcore"});
    }
    if (size != size_ || rank < 1 || rank >= size_) {
      raise<mismatch_error>({"rank ", rank, " expects a group of ", size, " but rank 0 one of ",
                             size_, "; do two jobs share a job name (HVCORE_JOB)?"});
    }
    peer& place = peers_[static_cast<std::size_t>(rank)];
    if (place.socket) {
      raise<mismatch_error>({"two processes claim to be rank ", rank,
                             "; do two jobs share a job name (HVCORE_JOB)?"});
    }
    place = {std::move(caller), tag::hello};
  }

  [[gnu::cold]] void find_rank_zero() {
    wait_until(&rendezvous::try_to_connect);
    if (!peers_.front().socket.is_same_user()) {
      peers_.front().socket = {};
      raise<backend_error>({"another user's process listens on this job's socket, @", name_});
    }
    text hello;
    for (const int value : {protocol_version, rank_, size_}) {
      write_value(hello, value);
    }
    send_all(tag::hello, hello);
  }

  bool try_to_connect() {
    peers_.front().socket = local_socket::connect(name_);
    return static_cast<bool>(peers_.front().socket);
  }

  void await_from_all(tag kind) {
    awaited_ = kind;
    wait_until(&rendezvous::all_have_sent);
  }

  [[gnu::cold]] bool all_have_sent() {
    bool all = true;
    for (std::size_t rank = rank_ == 0 ? 1 : 0; rank < peers_.size(); ++rank) {
      peer& each = peers_[rank];
      if (local_socket::packet next; each.socket && each.socket.receive(next)) {
        each.latest = read(static_cast<int>(rank), next);
      }
      all = all && each.latest == awaited_;
    }
    return all;
  }

  [[gnu::cold]] tag read(int rank, local_socket::packet& received) {
    if (received.body.empty()) {
      raise_peer_error(rank, {"rank ", rank, " ended while the ranks were connecting"});
    }
    const auto kind = static_cast<tag>(*received.body.data());
    record_reader body(std::string_view(received.body).substr(1));
    if (kind == tag::failed) {
      read_failure(body).raise();
    }
    missing_ = kind == tag::missing ? std::string_view(received.body).substr(1) : "";
    if (kind == tag::offer) {
      file_ = std::move(received.file);
      if (!file_) {
        raise<resource_error>({"rank ", rank_, " has too many open files (ulimit -n)"});
      }
    }
    return kind;
  }

  text name_;
  int rank_;
  int size_;
  const watchdog& watch_;
  function_ref<void()> check_health_;

  local_socket listener_;
  lean_vector<local_socket> strangers_;  // Connected, but yet to say who they are.
  lean_vector<peer> peers_;              // By rank. Other ranks have only rank 0.
  tag awaited_ = tag::none;
  text missing_;  // Their ranks, as rank 0 last told the others.
  file_descriptor file_;
};

}  // namespace hvcore::detail::shm
