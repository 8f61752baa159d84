// What a backend adds to its recovery, so that its group can admit ranks and let ranks leave.
#pragma once

#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/backend.hpp>

namespace hvcore::detail {

/// Describes the rendezvous at which the ranks of a job meet its newcomers.
struct admission_plan {
  int rank = 0;
  int size = 0;

  /// A name that no other rendezvous has.
  std::string job{};

  /// The address of rank 0. It is empty on the old ranks, whose backend knows it.
  std::string root_host{};

  bool may_span_hosts = false;

  /// It is called during the rendezvous, and throws to abandon it.
  std::function<void()> check_health{};
};

/// The group of a connected backend. Its functions may be called once the backend has left.
class resizable_group {
 public:
  resizable_group() = default;
  resizable_group(const resizable_group&) = delete;
  resizable_group& operator=(const resizable_group&) = delete;
  virtual ~resizable_group() = default;

  /// Names the way in which the ranks communicate. A newcomer must use the same.
  [[nodiscard]] virtual std::string_view library() const = 0;

  /// Tells the other ranks that this one will never vote in a recovery of this group. They then
  /// neither wait for it, nor count it against their quorum.
  virtual void retire() = 0;

  /// Makes the backend's next regroup() follow `plan`. A newcomer calls that without any agree().
  void plan_admission(admission_plan plan) { plan_ = std::move(plan); }

  /// Returns the plan for this regroup(), or nothing if that is an ordinary one.
  std::optional<admission_plan> take_plan() { return std::exchange(plan_, {}); }

 private:
  std::optional<admission_plan> plan_;
};

/// What library() returns for shared memory, which cannot gain another host.
inline constexpr std::string_view shm_library = "shared memory";

/// `resizable()` returns null if the group turns out not to be resizable after all.
template <class B>
concept resizable_backend = shrinking_backend<B> && requires(B b) {
  { b.resizable() } -> std::same_as<resizable_group*>;
};

}  // namespace hvcore::detail
