// The rendezvous on one host, by which the ranks of a group come to hold the same memory file.
//
// Rank 0 listens on an abstract Unix socket that is named after the user and the job. The steps:
// 1. hello: each other rank connects and identifies itself, with the job's secret if there is one.
//    Rank 0 then stops listening.
// 2. offer: rank 0 creates the file and sends its descriptor.
// 3. ready: each other rank has mapped the file.
// 4. go: rank 0 confirms that all have.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/job_secret.hpp>
#include <hvcore/detail/bootstrap/star_rendezvous.hpp>
#include <hvcore/detail/bootstrap/unix_channel.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/support/hash.hpp>

namespace hvcore::detail::shm {

/// Shares one file among the ranks of a host. Either all ranks succeed, or all throw the same
/// error.
class rendezvous {
  using message_tag = bootstrap::message_tag;
  using rank_identity = bootstrap::rank_identity;
  using unix_channel = bootstrap::unix_channel;
  using star = bootstrap::star_rendezvous<unix_channel>;

 public:
  /// `check_health` runs during every wait, and should throw to abandon it. It and `watch` must
  /// outlive this object.
  [[gnu::cold]] rendezvous(std::string_view job, int rank, int size, const watchdog& watch,
                           function_ref<void()> check_health)
      : socket_name_(concat({"hvcore/", ::geteuid(), "/", hasher().add(job).value()})),
        check_health_(check_health),
        star_(rank, size, watch) {}

  [[nodiscard]] int rank() const { return star_.rank(); }
  [[nodiscard]] int size() const { return star_.size(); }

  /// Runs the rendezvous. Rank 0 calls `create()` to get the file, and then every rank calls
  /// `adopt(file)`. Returns the file once all ranks have done so.
  [[gnu::cold]] file_descriptor share(function_ref<file_descriptor()> create,
                                      function_ref<void(const file_descriptor&)> adopt) {
    try {
      file_descriptor file = rank() == 0 ? offer_file(create) : receive_file();
      adopt(file);
      if (rank() == 0) {
        wait_for(ready);
        star_.send_to_peers(message_tag::go);
      } else {
        star_.send_to_peers(ready);
        wait_for(message_tag::go);
      }
      return file;
    } catch (...) {
      const failure cause = failure::current();
      star_.send_failure_to_peers(cause);
      for (unix_channel& channel : unidentified_) {
        star::send_failure(channel, cause);
      }
      throw;
    }
  }

 private:
  static constexpr message_tag offer{'o'};
  static constexpr message_tag ready{'r'};

  [[gnu::cold]] file_descriptor offer_file(function_ref<file_descriptor()> create) {
    if (size() > 1) {
      admit_all();
    }
    file_descriptor file = create();
    for (int peer = 1; peer < size(); ++peer) {
      star_.channel_to(peer).send(make_record(offer), file);
    }
    return file;
  }

  [[gnu::cold]] void admit_all() {
    listener_ = local_socket::listen(socket_name_);
    if (!listener_) {
      raise<usage_error>({"another rank 0 of the same job is starting on this host; two groups ",
                          "that start at once need different job names (HVCORE_JOB)"});
    }
    wait_for(message_tag::hello, &rendezvous::accept_and_poll);
    // The listener closes before any rank can finish, so that the job's next communicator cannot
    // connect to it by mistake.
    listener_ = {};
    unidentified_.clear();
  }

  /// Admits the ranks whose hello has arrived, and returns whether that makes all of them.
  [[gnu::cold]] bool accept_and_poll() {
    while (local_socket socket = listener_.accept()) {
      if (socket.is_same_user()) {
        unidentified_.emplace_back(std::move(socket));
      }
    }
    for (std::size_t i = unidentified_.size(); i-- > 0;) {
      const std::optional<std::string> record = unidentified_[i].receive();
      if (!record && !unidentified_[i].has_ended()) {
        continue;
      }
      unix_channel channel = std::exchange(unidentified_[i], std::move(unidentified_.back()));
      unidentified_.pop_back();
      if (record) {
        identify(*record, channel);
      }
    }
    return poll();
  }

  /// Admits the rank whose first record is `hello`. A connection that starts with anything else is
  /// not from hvcore, and is left to close.
  [[gnu::cold]] void identify(std::string_view hello, unix_channel& channel) {
    constexpr std::size_t header_size = 1 + sizeof(rank_identity);
    if (hello.size() < header_size || hello.front() != static_cast<char>(message_tag::hello)) {
      return;
    }
    if (secret_.matches(hello.substr(header_size))) {
      star_.admit(load_unaligned<rank_identity>(bytes_in(hello).data() + 1), std::move(channel));
    } else {
      star::send_failure(channel, bootstrap::job_secret::mismatch());
    }
  }

  [[gnu::cold]] file_descriptor receive_file() {
    wait_for(offer, &rendezvous::try_to_connect);
    const rank_identity hello{.rank = rank(), .size = size()};
    star_.send_to_peers(message_tag::hello, concat({text_in(bytes_of(hello)), secret_.text()}));
    wait_for(offer);
    file_descriptor file = star_.channel_to(0).take_file();
    if (!file) {
      // The kernel drops a descriptor that the receiving process has no room for.
      raise<relayed_resource_error>({"rank ", rank(), " has too many open files (ulimit -n)"});
    }
    return file;
  }

  [[gnu::cold]] bool try_to_connect() {
    local_socket socket = local_socket::connect(socket_name_);
    if (!socket) {
      return false;
    }
    if (!socket.is_same_user()) {
      raise<backend_error>(
          {"another user's process listens on this job's socket, @", socket_name_});
    }
    star_.channel_to(0) = unix_channel(std::move(socket));
    return true;
  }

  bool poll() { return star_.poll(); }

  /// All waits share this function, which keeps the start-up code small.
  [[gnu::cold]] void wait_for(message_tag step, bool (rendezvous::*is_done)() = &rendezvous::poll) {
    const auto rest = [&](seconds pause) {
      std::vector<pollfd> sockets;
      sockets.push_back(listener_.readable());
      for (const unix_channel& channel : unidentified_) {
        sockets.push_back(channel.poll_request());
      }
      star_.sleep(sockets, pause);
      check_health_();
    };
    star_.wait_for(step, [&] { return (this->*is_done)(); }, rest);
  }

  std::string socket_name_;
  bootstrap::job_secret secret_;
  function_ref<void()> check_health_;
  local_socket listener_;
  std::vector<unix_channel> unidentified_;  // These have yet to send their hello.
  star star_;
};

}  // namespace hvcore::detail::shm
