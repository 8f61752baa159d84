// The side of a newcomer in admission_protocol.hpp.
#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/growth_environment.hpp>
#include <hvcore/detail/bootstrap/network_group_setup.hpp>
#include <hvcore/detail/bootstrap/root_search.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/recovery/admission_protocol.hpp>
#include <hvcore/detail/recovery/invitation.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail::growth {

/// Finds rank 0 of a running job, and waits there for an invitation.
///
/// A former rank 0 whose program hangs still answers, because another thread does that. It looks
/// like a job that rarely commits. So the client goes on searching while it waits, applies to every
/// rank 0 that it finds, and takes the first invitation.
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
  client(std::string_view job, growth_scope scope, std::string_view hosts, seconds search_limit)
      : group_{.job = service_name(job)},
        root_{.hosts = split_hosts(hosts), .ports = bootstrap::ports_for_job(group_.job)},
        scope_(scope),
        search_limit_(search_limit) {}

  /// Returns an invitation, or nothing if the job has finished. If rank 0 is lost meanwhile, it
  /// searches for the next one. Throws mismatch_error if the job refuses this process, and
  /// timeout_error if a search finds no job.
  std::optional<invitation> await_invitation(const application& own, const observer& caller) {
    bootstrap::rendezvous_store store(group_, root_);
    bootstrap::root_search search(store, secret_, 0, 0);
    clock::time_point last_contact = clock::now();
    clock::time_point next_search = last_contact;
    for (;; caller.poll()) {
      for (contact& each : contacts_) {
        if (const std::optional<std::string> record = read_decision(each, caller)) {
          channel_ = std::move(each.channel);
          return is_step(*record, finished_step)
                     ? std::nullopt
                     : std::optional(invitation::read(std::string_view(*record).substr(1)));
        }
      }
      if (!contacts_.empty()) {
        last_contact = clock::now();
      }
      if (std::erase_if(contacts_, [](const contact& each) { return each.is_lost(); }) != 0) {
        search.skip_none();
      }
      send_heartbeats();
      if (const clock::time_point now = clock::now(); contacts_.empty() || now >= next_search) {
        apply_to_next(search, own);
        // Looking up a name may block, and must not keep the heartbeats back for much of the time.
        next_search = now + heartbeat_interval + 20 * (clock::now() - now);
      }
      if (contacts_.empty()) {
        check_search_time(clock::now() - last_contact, store);
      }
      await_messages();
    }
  }

  /// Returns the connection on which the invitation came. Its end tells either side that the other
  /// has given the admission up.
  bootstrap::tcp_channel take_channel() { return std::exchange(channel_, {}); }

 private:
  static constexpr std::chrono::milliseconds poll_interval{20};

  /// A rank 0 to which this process has applied.
  struct contact {
    bootstrap::tcp_channel channel;
    std::string welcome;  // It identifies the rank 0, which may be reached under several names.
    clock::time_point heard_at = clock::now();
    bool has_accepted = false;

    [[nodiscard]] bool is_lost() const {
      return channel.has_ended() || clock::now() - heard_at > root_silence_limit;
    }
  };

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

  /// Takes one step of the search, and applies to the rank 0 that it finds, if that is a new one.
  void apply_to_next(bootstrap::root_search& search, const application& own) {
    std::optional<bootstrap::root_search::result> found = search.poll();
    if (!found) {
      return;
    }
    check_not_refused(found->reply);
    search.skip(found->candidate);
    if (std::ranges::find(contacts_, found->reply, &contact::welcome) == contacts_.end()) {
      found->channel.send(bootstrap::make_record(application_step, own.record()));
      contacts_.push_back({std::move(found->channel), std::move(found->reply)});
    }
  }

  void check_search_time(seconds waited, const bootstrap::rendezvous_store& store) const {
    if (!exceeds(waited, search_limit_)) {
      return;
    }
    const std::string_view advice =
        scope_ == growth_scope::host
            ? " With HVCORE_GROWTH=host it listens only on loopback, so list localhost."
            : "";
    raise<timeout_error>({"timeout: this newcomer has looked for its job for ",
                          seconds_text(waited.count()), " at ", store.describe(),
                          ". The job may have ended, or have another HVCORE_JOB.", advice,
                          " The limit is HVCORE_ELASTIC_TIMEOUT."});
  }

  /// Reads all that has arrived, and returns the last step of the conversation if that has come.
  static std::optional<std::string> read_decision(contact& root, const observer& caller) {
    while (std::optional<std::string> record = root.channel.receive()) {
      check_not_refused(*record);
      if (is_step(*record, invitation_step) || is_step(*record, finished_step)) {
        return record;
      }
      root.heard_at = clock::now();
      if (is_step(*record, heartbeat_step) && !std::exchange(root.has_accepted, true)) {
        caller.on_accepted();
      }
    }
    return std::nullopt;
  }

  void send_heartbeats() {
    if (clock::now() - sent_at_ < heartbeat_interval) {
      return;
    }
    for (contact& each : contacts_) {
      each.channel.send(bootstrap::make_record(heartbeat_step));
    }
    sent_at_ = clock::now();
  }

  void await_messages() const {
    std::vector<pollfd> sockets;
    sockets.reserve(contacts_.size());
    for (const contact& each : contacts_) {
      sockets.push_back(each.channel.poll_request());
    }
    wait_readable(sockets, poll_interval);
  }

  network_group group_;  // Only its name is used.
  bootstrap::root_location root_;
  growth_scope scope_;
  seconds search_limit_;
  bootstrap::job_secret secret_;
  std::vector<contact> contacts_;
  clock::time_point sent_at_ = clock::now();
  bootstrap::tcp_channel channel_;
};

}  // namespace hvcore::detail::growth
