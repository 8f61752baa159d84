// The part of `membership` that needs no communicator: the environment, the launcher's files, and
// the connections between rank 0 and the newcomers. detail/impl/membership_core.hpp defines it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include <hvcore/config.hpp>
#include <hvcore/detail/recovery/invitation.hpp>
#include <hvcore/detail/recovery/resizable_group.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail {

class membership_core {
 public:
  /// The arguments are those of `membership`.
  membership_core(std::string model, int min_size, std::function<bool()> should_leave);

  [[nodiscard]] bool can_resize() const;
  [[nodiscard]] int min_size() const;
  [[nodiscard]] int max_resets() const;

  /// Takes note of the communicator's backend and settings, before anything below is used. Throws
  /// usage_error if `group` is null, or cannot grow as far as the environment says.
  void attach(const resizable_group* group, const config& settings);

  /// Appends a line to the launcher's status file.
  void report(text_pieces words) const;

  /// Returns whether this process has been asked to leave. Once true, it stays so.
  bool wants_to_leave();

  /// Stops listening, reports that this process has left, and throws left_job.
  [[noreturn]] void leave();

  /// Dismisses the newcomers that are still waiting, and reports that the job has finished.
  void finish();

  // ---- A job that is too small ----

  /// Returns whether a job that has waited this long for its minimum size must give up.
  [[nodiscard]] bool is_overdue(seconds waited) const;

  /// Sleeps between two looks for newcomers.
  static void pause();

  // ---- Rank 0 ----

  /// Starts to listen if it has not yet, and returns whether a newcomer is ready to be admitted.
  bool look_for_newcomers();

  /// Chooses up to `most` newcomers for the next admission, and returns their number.
  int choose_newcomers(int most);

  /// Invites the chosen newcomers to be the last ranks of the group that `offer` describes.
  void invite(invitation offer);

  // ---- A newcomer ----

  /// Waits for an invitation; see membership::enter() for what it throws. `failures` counts the
  /// admissions of this process that have failed.
  invitation await_invitation(int failures, const std::function<void()>& poll);

  /// Reports that the job has refused this process, and throws `cause`.
  [[noreturn]] void raise_refusal(const failure& cause) const;

  // ---- All ranks of an admission ----

  /// Returns the plan for the backend. It refers to this object.
  admission_plan plan_for(const invitation& offer);

  /// Returns how long one step of an admission may take. Zero means for ever.
  [[nodiscard]] seconds admission_timeout() const;

  /// Runs `step`. If that takes too long, it calls `interrupt` on another thread, and throws
  /// timeout_error.
  void run_admission_step(function_ref<void()> step, function_ref<void()> interrupt) const;

  /// Closes the connections between rank 0 and the newcomers of this admission.
  void end_admission();

 private:
  struct parts;

  struct deleter {
    void operator()(parts* self) const;
  };

  std::unique_ptr<parts, deleter> self_;
};

}  // namespace hvcore::detail

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/membership_core.hpp>
#endif
