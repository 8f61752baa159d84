// The side of rank 0 in admission_protocol.hpp.
#pragma once

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/bootstrap_listener.hpp>
#include <hvcore/detail/bootstrap/growth_environment.hpp>
#include <hvcore/detail/bootstrap/network_group_setup.hpp>
#include <hvcore/detail/bootstrap/tcp_channel.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/os/poller.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/os/thread.hpp>
#include <hvcore/detail/recovery/admission_protocol.hpp>

namespace hvcore::detail::growth {

/// Listens for newcomers, checks them, and keeps them waiting until they are taken. A thread of its
/// own does that, so that a newcomer is ready by the next commit, and no caller holds up training.
class server {
  using tcp_channel = bootstrap::tcp_channel;

 public:
  /// Throws backend_error if all the ports of the job are in use.
  server(std::string_view job, growth_scope scope, std::string description)
      : description_(std::move(description)),
        key_(hasher().add(service_name(job)).value()),
        listener_(tcp_listener(address_for(scope), bootstrap::ports_for_job(service_name(job))),
                  secret_) {
    const blocked_signals inherited;
    thread_ = joining_thread([this] { serve(); });
    thread_.set_name("hvcore-admit");
  }

  server(const server&) = delete;
  server& operator=(const server&) = delete;

  ~server() {
    is_stopping_ = true;
    poller_.wake();
  }

  [[nodiscard]] bool has_ready_newcomer() {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(newcomers_, &newcomer::is_ready);
  }

  /// Chooses up to `most` newcomers that are ready, in the order of their arrival, and returns
  /// their number. One whose admission has failed before comes last and alone, because it may have
  /// been the cause, and must not keep the others out. The chosen go on getting heartbeats.
  int choose(int most) {
    const std::lock_guard lock(mutex_);
    for (newcomer& each : newcomers_) {
      each.is_chosen = false;
    }
    int count = 0;
    for (const bool may_have_failed : {false, true}) {
      for (newcomer& each : newcomers_) {
        const bool fits = may_have_failed ? count == 0 : each.failures == 0;
        if (each.is_ready() && fits && count < most) {
          each.is_chosen = true;
          ++count;
        }
      }
    }
    return count;
  }

  /// Returns the connections of the last choice, including any that have ended since.
  std::vector<tcp_channel> take_chosen() {
    const std::lock_guard lock(mutex_);
    std::vector<tcp_channel> taken;
    for (newcomer& each : newcomers_) {
      if (std::exchange(each.is_chosen, false)) {
        taken.push_back(std::exchange(each.channel, {}));
      }
    }
    poller_.wake();
    return taken;
  }

  /// Tells the newcomers that are still waiting that the job has finished.
  void dismiss_all() {
    const std::lock_guard lock(mutex_);
    for (newcomer& each : newcomers_) {
      each.channel.send(bootstrap::make_record(finished_step));
    }
  }

  /// Returns why a newcomer was last refused, if one has been since the previous call.
  std::string take_refusal() {
    const std::lock_guard lock(mutex_);
    return std::exchange(refusal_, {});
  }

 private:
  struct newcomer {
    tcp_channel channel;
    bool is_accepted = false;
    bool is_chosen = false;
    int failures = 0;
    clock::time_point heard_at{};

    [[nodiscard]] bool is_gone() const { return !channel || channel.has_ended(); }

    [[nodiscard]] bool is_ready() const {
      return is_accepted && !is_gone() && clock::now() - heard_at < newcomer_silence_limit;
    }
  };

  static ip_address address_for(growth_scope scope) {
    return scope == growth_scope::network ? ip_address::wildcard()
                                          : ip_address::resolve("127.0.0.1", AI_NUMERICHOST).at(0);
  }

  void serve() {
    std::vector<pollfd> sockets;
    while (!is_stopping_) {
      sockets.clear();
      seconds pause = std::chrono::hours(1);
      try {
        progress(sockets);
      } catch (const std::exception&) {
        pause = heartbeat_interval;  // The process is out of descriptors or memory, for now.
      }
      poller_.sleep(pause, sockets);
    }
  }

  /// Handles all that has arrived, and appends the sockets on which more may.
  void progress(std::vector<pollfd>& sockets) {
    const std::lock_guard lock(mutex_);
    for (newcomer& each : newcomers_) {
      read_from(each);
    }
    listener_.accept(key_, [&](const bootstrap::tcp_hello& hello, tcp_connection& connection) {
      welcome(hello, newcomers_.emplace_back(newcomer{tcp_channel(std::move(connection))}));
    });
    std::erase_if(newcomers_,
                  [](const newcomer& each) { return each.is_gone() && !each.is_chosen; });
    listener_.list_sockets(sockets);
    for (const newcomer& each : newcomers_) {
      if (!each.is_gone()) {
        sockets.push_back(each.channel.poll_request());
      }
    }
  }

  void welcome(const bootstrap::tcp_hello& hello, newcomer& caller) {
    if (hello.version != protocol_version) {
      return refuse(caller, concat({"it speaks hvcore protocol ", hello.version, " but the job ",
                                    protocol_version}));
    }
    caller.channel.send(bootstrap::make_record(bootstrap::welcome_step, identity_));
  }

  void read_from(newcomer& caller) try {
    while (const std::optional<std::string> record = caller.channel.receive()) {
      if (record->starts_with(static_cast<char>(application_step))) {
        examine(application::read(std::string_view(*record).substr(1)), caller);
      }
      caller.heard_at = clock::now();
      caller.channel.send(bootstrap::make_record(heartbeat_step));
    }
  } catch (const backend_error&) {
    refuse(caller, "its application is malformed");
  }

  void examine(const application& given, newcomer& caller) {
    const std::string difference = find_difference(given, application::of(description_, 0));
    if (!difference.empty()) {
      return refuse(caller, difference);
    }
    caller.is_accepted = true;
    caller.failures = given.failures;
  }

  void refuse(newcomer& caller, std::string_view reason) {
    refusal_ = concat({"the job has refused a newcomer, because ", reason});
    bootstrap::star_rendezvous<tcp_channel>::send_failure(
        caller.channel, make_failure(failure::category::mismatch, -1, {refusal_}));
    caller.channel = {};
  }

  std::string description_;
  std::string identity_ = concat({random_token()});
  std::uint64_t key_;
  bootstrap::job_secret secret_;
  bootstrap::bootstrap_listener listener_;
  std::mutex mutex_;  // It guards the next two members.
  std::vector<newcomer> newcomers_;
  std::string refusal_;
  poller poller_;
  std::atomic<bool> is_stopping_ = false;
  joining_thread thread_;  // It comes last, so that it is joined first.
};

}  // namespace hvcore::detail::growth
