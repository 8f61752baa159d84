// The side of a newcomer in admission_protocol.hpp.
#pragma once

#include <poll.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/network_group_setup.hpp>
#include <hvcore/detail/bootstrap/root_search.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/recovery/admission_protocol.hpp>
#include <hvcore/detail/recovery/invitation.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail::growth {

/// Finds rank 0 of a running job, and waits there for an invitation.
class client {
 public:
  /// What the client needs of its caller while it waits.
  struct observer {
    /// It is called every few milliseconds, and may throw to abandon the wait.
    function_ref<void()> poll;

    /// It is called whenever a rank 0 has accepted the application.
    function_ref<void()> on_accepted;
  };

  /// `hosts` lists, with commas between them, the hosts on which rank 0 may be. A search gives up
  /// after `search_limit`, unless that is zero.
  client(std::string_view job, std::string_view hosts, seconds search_limit)
      : group_{.job = service_name(job)},
        root_{.hosts = split_hosts(hosts), .ports = bootstrap::ports_for_job(group_.job)},
        search_limit_(search_limit) {}

  /// Returns an invitation, or nothing if the job has finished. If rank 0 is lost meanwhile, it
  /// searches for the next one. Throws mismatch_error if the job refuses this process, and
  /// timeout_error if a search finds no job.
  std::optional<invitation> await_invitation(const application& own, const observer& caller) {
    while (true) {
      find_root(caller);
      channel_.send(bootstrap::make_record(application_step, own.record()));
      if (const std::optional<std::string> record = await_decision(caller)) {
        return is_step(*record, finished_step)
                   ? std::nullopt
                   : std::optional(invitation::read(std::string_view(*record).substr(1)));
      }
    }
  }

  /// Returns the connection on which the invitation came. Its end tells either side that the other
  /// has given the admission up.
  bootstrap::tcp_channel take_channel() { return std::exchange(channel_, {}); }

 private:
  static constexpr std::chrono::milliseconds poll_interval{20};

  static std::vector<std::string> split_hosts(std::string_view list) {
    std::vector<std::string> hosts;
    for (std::string_view rest = list; !rest.empty();) {
      if (const std::string_view host = trim(take_field(rest, ',')); !host.empty()) {
        hosts.emplace_back(bootstrap::without_brackets(host));
      }
    }
    if (hosts.empty()) {
      raise<usage_error>({"HVCORE_JOB_HOSTS is ", in_quotes(list),
                          "; expected the job's hosts, such as node1,node2"});
    }
    return hosts;
  }

  static bool is_step(std::string_view record, bootstrap::message_tag step) {
    return record.starts_with(static_cast<char>(step));
  }

  static void check_not_refused(std::string_view record) {
    if (is_step(record, bootstrap::message_tag::failed)) {
      record_reader cause(record.substr(1));
      read_failure(cause).raise();
    }
  }

  void find_root(const observer& caller) {
    channel_ = {};
    bootstrap::rendezvous_store store(group_, root_);
    bootstrap::root_search search(store, secret_, 0, 0);
    for (const clock::time_point start = clock::now();; caller.poll()) {
      if (std::optional<bootstrap::root_search::result> found = search.poll()) {
        check_not_refused(found->reply);
        channel_ = std::move(found->channel);
        return;
      }
      if (const seconds waited = clock::now() - start; exceeds(waited, search_limit_)) {
        raise<timeout_error>({"timeout: this newcomer has looked for its job for ",
                              seconds_text(waited.count()), " at ", store.describe(),
                              ". The job may have ended, or have another HVCORE_JOB. The limit is ",
                              "HVCORE_ELASTIC_TIMEOUT."});
      }
      std::this_thread::sleep_for(poll_interval);
    }
  }

  /// Returns the last step of the conversation, or nothing if rank 0 has ended or fallen silent.
  std::optional<std::string> await_decision(const observer& caller) {
    clock::time_point heard_at = clock::now();
    clock::time_point sent_at = heard_at;
    for (bool is_accepted = false;; caller.poll()) {
      while (std::optional<std::string> record = channel_.receive()) {
        check_not_refused(*record);
        if (is_step(*record, invitation_step) || is_step(*record, finished_step)) {
          return record;
        }
        heard_at = clock::now();
        if (is_step(*record, heartbeat_step) && !std::exchange(is_accepted, true)) {
          caller.on_accepted();
        }
      }
      if (channel_.has_ended() || clock::now() - heard_at > root_silence_limit) {
        return std::nullopt;
      }
      if (clock::now() - sent_at > heartbeat_interval) {
        channel_.send(bootstrap::make_record(heartbeat_step));
        sent_at = clock::now();
      }
      std::vector<pollfd> sockets{channel_.poll_request()};
      wait_readable(sockets, poll_interval);
    }
  }

  network_group group_;  // Only its name is used.
  bootstrap::root_location root_;
  seconds search_limit_;
  bootstrap::job_secret secret_;
  bootstrap::tcp_channel channel_;
};

}  // namespace hvcore::detail::growth
