// Defines what <hvcore/detail/training/membership_core.hpp> declares.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/growth_environment.hpp>
#include <hvcore/detail/launch/launcher_files.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/os/time_limit.hpp>
#include <hvcore/detail/recovery/admission_client.hpp>
#include <hvcore/detail/recovery/admission_server.hpp>
#include <hvcore/detail/settings/setting.hpp>
#include <hvcore/detail/training/membership_core.hpp>

// NOLINTBEGIN(misc-definitions-in-headers): in separate compilation, one file includes this header.
namespace hvcore::detail {

struct membership_core::parts {
  std::string model;
  int min_size;
  std::function<bool()> should_leave;

  growth_scope scope = growth_from_environment();
  std::string job{variable("HVCORE_JOB").value()};
  int max_resets = count_from_environment("HVCORE_MAX_RESETS", std::numeric_limits<int>::max());
  seconds elastic_timeout{variable("HVCORE_ELASTIC_TIMEOUT").as_seconds(600)};
  seconds admission_timeout{variable("HVCORE_ADMISSION_TIMEOUT").as_seconds(10)};
  launcher_files launcher{};
  fork_detector fork{};

  // attach() sets these.
  std::string description{};  // All that a newcomer must have in common with the job.
  logger log{log_level::off, {}};

  bool is_leaving = false;
  bool has_failed_to_listen = false;
  std::optional<growth::server> server{};

  // During an admission, these lead from rank 0 to each newcomer, and from a newcomer to rank 0.
  std::vector<bootstrap::tcp_channel> channels{};
};

// A forked child has the server's memory but not its thread, and so must not wait for that.
HVCORE_INLINE void membership_core::deleter::operator()(parts* self) const {
  if (!self->fork.in_child()) {
    delete self;
  }
}

HVCORE_OUT_OF_LINE membership_core::membership_core(std::string model, int min_size,
                                                    std::function<bool()> should_leave)
    : self_(new parts{std::move(model),
                      std::max(min_size, count_from_environment("HVCORE_MIN_SIZE", 1)),
                      std::move(should_leave)}) {
  if (!can_resize()) {
    if (is_newcomer_process() || self_->launcher.has_leave_file() || self_->should_leave) {
      raise<usage_error>({"a rank can enter or leave a running job only if HVCORE_GROWTH is set, ",
                          "to host or network, on all ranks"});
    }
  } else if (self_->job.empty() || !bootstrap::job_secret().is_set()) {
    raise<usage_error>({"HVCORE_GROWTH needs HVCORE_JOB and HVCORE_SECRET, by which a newcomer ",
                        "finds its job and is admitted; set them on all ranks"});
  }
}

HVCORE_INLINE bool membership_core::can_resize() const {
  return self_->scope != growth_scope::off;
}

HVCORE_INLINE int membership_core::min_size() const {
  return self_->min_size;
}

HVCORE_INLINE int membership_core::max_resets() const {
  return self_->max_resets;
}

HVCORE_OUT_OF_LINE void membership_core::attach(const resizable_group* group,
                                                const config& settings) {
  if (group == nullptr) {
    raise<usage_error>({"HVCORE_GROWTH is set, but this communicator cannot change its size. That ",
                        "needs shared memory, UCX or Gloo, and no spawn() with a loss_policy."});
  }
  if (self_->scope == growth_scope::network && group->library() == shm_library) {
    raise<usage_error>({"HVCORE_GROWTH is network, but the backend is shared memory, which serves ",
                        "one host; use a hierarchy, or set HVCORE_GROWTH to host"});
  }
  std::string& lines = self_->description;
  lines = concat({"backend: ", group->library(), "\nHVCORE_GROWTH: ", name_of(self_->scope), "\n"});
  append(lines, {"the minimum size (HVCORE_MIN_SIZE): ", min_size(), "\n"});
  append(lines, {"HVCORE_MAX_RESETS: ", max_resets(), "\n"});
  for_each_setting([&](const setting& row, const auto& format) {
    if (row.must_agree) {
      append(lines, {row.label(), ": ", format.show(settings.*format.field), "\n"});
    }
  });
  append(lines, {self_->model});
  self_->log = logger(settings.log_level, settings.log);
}

HVCORE_INLINE void membership_core::report(text_pieces words) const {
  self_->launcher.report(words);
}

HVCORE_INLINE bool membership_core::wants_to_leave() {
  self_->is_leaving = self_->is_leaving || self_->launcher.asks_to_leave() ||
                      (self_->should_leave && self_->should_leave());
  return self_->is_leaving;
}

HVCORE_INLINE void membership_core::leave() {
  self_->server.reset();
  report({"left"});
  raise<left_job>({"this rank has left the job, as it was asked to"});
}

HVCORE_INLINE void membership_core::finish() {
  if (self_->server) {
    self_->server->dismiss_all();
    self_->server.reset();
  }
  report({"finished"});
}

HVCORE_INLINE bool membership_core::is_overdue(seconds waited) const {
  return exceeds(waited, self_->elastic_timeout);
}

HVCORE_INLINE void membership_core::pause() {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

HVCORE_OUT_OF_LINE bool membership_core::look_for_newcomers() {
  std::optional<growth::server>& server = self_->server;
  if (!server) {
    try {
      server.emplace(self_->job, self_->scope, self_->description);
    } catch (const backend_error& problem) {
      // Training does not depend on newcomers, so it goes on, and the next commit tries again.
      if (!std::exchange(self_->has_failed_to_listen, true)) {
        self_->log(log_level::warning, concat({"no newcomer can enter: ", problem.what()}));
      }
    }
    return false;
  }
  if (const std::string refusal = server->take_refusal(); !refusal.empty()) {
    self_->log(log_level::warning, refusal);
  }
  return server->has_ready_newcomer();
}

HVCORE_INLINE int membership_core::choose_newcomers(int most) {
  end_admission();
  return self_->server ? self_->server->choose(most) : 0;
}

HVCORE_INLINE void membership_core::invite(invitation offer) {
  if (self_->server) {
    self_->channels = self_->server->take_chosen();
  }
  offer.rank = offer.size() - static_cast<int>(self_->channels.size());
  for (bootstrap::tcp_channel& newcomer : self_->channels) {
    offer.root_host = newcomer.own_address().host();
    newcomer.send(bootstrap::make_record(growth::invitation_step, offer.record()));
    ++offer.rank;
  }
}

HVCORE_OUT_OF_LINE invitation membership_core::await_invitation(int failures,
                                                                const std::function<void()>& poll) {
  end_admission();
  const auto check_still_wanted = [&] {
    if (wants_to_leave()) {
      leave();
    }
    if (poll) {
      poll();
    }
  };
  const auto report_waiting = [&] { report({"waiting"}); };
  growth::client client(self_->job, self_->scope, variable("HVCORE_JOB_HOSTS").value(),
                        self_->elastic_timeout);
  std::optional<invitation> offer;
  try {
    offer = client.await_invitation(growth::application::of(self_->description, failures),
                                    {check_still_wanted, report_waiting});
  } catch (const mismatch_error&) {
    raise_refusal(failure::current());
  }
  if (!offer) {
    report({"late"});
    raise<left_job>({"the job has finished before it admitted this newcomer"});
  }
  self_->channels.push_back(client.take_channel());
  return std::move(*offer);
}

HVCORE_INLINE void membership_core::raise_refusal(const failure& cause) const {
  report({"refused ", std::string_view(cause.what).substr(0, cause.what.find('\n'))});
  cause.raise();
}

HVCORE_INLINE admission_plan membership_core::plan_for(const invitation& offer) {
  const auto check_channels = [&channels = self_->channels, is_root = offer.rank == 0] {
    for (bootstrap::tcp_channel& channel : channels) {
      while (channel.receive()) {  // Late heartbeats may come before the end.
      }
      if (channel.has_ended()) {
        raise<backend_error>({is_root ? "a newcomer" : "rank 0", " has ended or given up"});
      }
    }
  };
  return {.rank = offer.rank,
          .size = offer.size(),
          .job = concat({offer.token}),
          .root_host = offer.root_host,
          .may_span_hosts = self_->scope == growth_scope::network,
          .check_health = check_channels};
}

HVCORE_INLINE seconds membership_core::admission_timeout() const {
  return self_->admission_timeout;
}

HVCORE_OUT_OF_LINE void membership_core::run_admission_step(function_ref<void()> step,
                                                            function_ref<void()> interrupt) const {
  if (admission_timeout() == seconds::zero()) {
    return step();
  }
  bool is_late = false;
  const auto give_up = [&] {
    is_late = true;
    interrupt();
  };
  try {
    const time_limit limit(admission_timeout(), give_up);
    step();
  } catch (const error&) {
    if (!is_late) {
      throw;
    }
  }
  if (is_late) {
    raise<timeout_error>(
        {"timeout: the state has not moved for ", seconds_text(admission_timeout().count())});
  }
}

HVCORE_INLINE void membership_core::end_admission() {
  self_->channels.clear();
}

}  // namespace hvcore::detail
// NOLINTEND(misc-definitions-in-headers)
