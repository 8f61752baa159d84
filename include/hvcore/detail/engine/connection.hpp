// A communicator's connection to the other ranks: its backend, and all that the backend refers to.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include <hvcore/backend.hpp>
#include <hvcore/detail/bootstrap/growth_environment.hpp>
#include <hvcore/detail/engine/diagnostics/trace_file.hpp>
#include <hvcore/detail/engine/world_names.hpp>
#include <hvcore/detail/interface/group_info.hpp>
#include <hvcore/detail/os/control_group.hpp>
#include <hvcore/detail/settings/setting.hpp>
#include <hvcore/detail/support/shutdown_counter.hpp>
#include <hvcore/detail/transport/transport.hpp>
#include <hvcore/watchdog.hpp>

namespace hvcore::detail {

class connection {
 public:
  /// Connects the backend, which waits for the other ranks to do the same.
  [[gnu::cold]] connection(std::unique_ptr<transport> backend, const config& settings,
                           group_origin origin)
      : group_{settings, std::move(origin)},
        watch_(make_watchdog(group_)),
        backend_(std::move(backend)),
        properties_(backend_->connect(context_)),
        transport_(backend_->innermost()),
        messages_(transport_.messages()) {
    group_.place = properties_.place;
    group_.backend = backend_.get();
    if (!group_.origin.file) {
      // NOLINTNEXTLINE(modernize-make-shared)
      group_.origin.file = std::shared_ptr<trace_file>(new trace_file);
    }
    watch_.shutting_down_ = &shutting_down_;
    watch_.rank_ = properties_.place.rank;
    watch_.subgroup_note_ = subgroup_note(group_.origin);
    watch_.spin_.yields = properties_.crowded;
    // Under a quota, polling uses up time that the awaited ranks need, and yielding saves none.
    if (control_groups().processor_quota() < static_cast<std::size_t>(group_.place.local_size)) {
      watch_.spin_.budget = spin_policy::budget_under_quota;
    }
    if (const std::string_view name = unknown_variable(); !name.empty()) {
      watch_.log(log_level::warning,
                 concat({in_quotes(name), " is not one of hvcore's variables"}));
    }
  }

  /// Connects the backend's GPU, if it has one. The ranks must have compared their settings.
  [[gnu::cold]] void connect_device(device_owner& owner) {
    gpu_ = backend_->connect_device({context_, properties_, transport_, &owner});
    group_.gpu = gpu_.get();
  }

  /// Returns whether this is the group of one that a newcomer has until its job admits it.
  [[nodiscard, gnu::cold]] bool awaits_admission() const {
    return group_.place.size == 1 && group_.origin.root_ranks.empty() && is_newcomer_process();
  }

  /// Makes the queries answer as a newcomer's do. The engine must have closed.
  [[gnu::cold]] void mark_as_newcomer() {
    group_.place = expected_place();
    group_.is_newcomer = true;
    group_.origin.is_replacement = true;
  }

  /// From here on, the watchdog limits waits by config::timeout and not by config::start_timeout.
  void finish_start_up() { watch_.starting_ = false; }

  /// Until the matching restore_waits(), the backend waits at most `shutdown_grace` for other
  /// ranks.
  void shorten_waits() { ++shutting_down_.threads; }
  void restore_waits() { --shutting_down_.threads; }

  [[nodiscard]] const group_info& group() const { return group_; }
  [[nodiscard]] const config& settings() const { return group_.settings; }
  [[nodiscard]] const backend_properties& properties() const { return properties_; }
  [[nodiscard]] const watchdog& watch() const { return watch_; }
  [[nodiscard]] const logger& log() const { return watch_.log_; }
  [[nodiscard]] const spin_policy& spin() const { return watch_.spin_; }

  /// Adds to an error of a subgroup which subgroup that is.
  [[gnu::cold]] void annotate(failure& cause) const {
    // An error may come back from another rank of the subgroup, which has annotated it already.
    if (!cause.what.ends_with(watch_.subgroup_note_)) {
      append(cause.what, {watch_.subgroup_note_});
    }
  }

  /// Only the holder of the progress token may call the transport, apart from its interrupt().
  [[nodiscard]] transport& peers() const { return transport_; }

  /// Returns null if the backend cannot send. Only the holder of the token may call the channel.
  [[nodiscard]] message_channel* messages() const { return messages_; }

  /// Returns null if the backend has no GPU.
  [[nodiscard]] device* gpu() const { return group_.gpu; }

  /// Tells the other ranks that this one leaves, unless that has been done.
  [[gnu::cold]] void leave(const failure* cause) {
    const std::lock_guard lock(leaving_);
    if (!std::exchange(has_left_, true)) {
      transport_.leave(cause);
    }
  }

  /// Does what transport::mark_failed() does, unless this rank has left.
  [[gnu::cold]] void mark_failed(const failure& cause) {
    const std::lock_guard lock(leaving_);
    if (!has_left_) {
      transport_.mark_failed(cause);
    }
  }

 private:
  [[gnu::cold]] static watchdog make_watchdog(const group_info& group) {
    watchdog watch(group.settings);
    if (group.origin.start_timeout != seconds::zero()) {
      watch.start_timeout_ = group.origin.start_timeout;
    }
    return watch;
  }

  group_info group_;
  shutdown_counter shutting_down_;
  watchdog watch_;
  backend_context context_{group_.settings, watch_};
  std::unique_ptr<transport> backend_;
  backend_properties properties_;
  transport& transport_;
  message_channel* messages_;
  std::mutex leaving_;  // It guards `has_left_`, for the GPU's watchdog thread.
  bool has_left_ = false;
  std::unique_ptr<device> gpu_;
};

}  // namespace hvcore::detail
