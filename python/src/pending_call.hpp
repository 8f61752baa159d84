// The object through which Python waits for a call and gets its result.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <hvcore/hvcore.hpp>

#include "arrays.hpp"
#include "released_gil.hpp"

namespace hvcore::python {

using any_request =
    std::variant<request, basic_request<int>, basic_request<std::string>,
                 basic_request<std::vector<std::string>>, basic_request<std::vector<any_tensor>>,
                 basic_request<alltoall_result<void, any_space>>>;

/// Holds a request of any kind, and the tensors that it uses. The caller must hold the GIL, which
/// is released while the request is polled or waited for.
class pending_call {
 public:
  pending_call(borrowed_tensors tensors, any_request started, int gpu)
      : tensors_(std::move(tensors)), request_(std::move(started)), gpu_(gpu) {}

  /// Waits for about `limit` at most. Returns whether the call has finished, with or without an
  /// error.
  bool wait_for(seconds limit) {
    return use([=](auto& each) { return each.wait_for(limit); });
  }

  /// Returns whether the call has finished. Throws its error if it has failed.
  bool test() {
    return use([](auto& each) { return each.test(); });
  }

  /// Waits for the call and returns its result. Python's signal handlers run during the wait. If
  /// one of them raises an exception, the call stays pending.
  nb::object wait() {
    while (!wait_for(std::chrono::milliseconds(50))) {
      if (PyErr_CheckSignals() != 0) {
        throw nb::python_error();
      }
    }
    if (!result_.is_valid()) {
      result_ = std::visit([this](auto& each) { return take(each); }, request_);
      tensors_ = {};
    }
    return result_;
  }

 private:
  template <class Action>
  bool use(Action action) {
    const released_gil unlocked;
    const std::lock_guard lock(mutex_);
    return std::visit(action, request_);
  }

  /// Converts the result of a finished call. It may keep the GIL, because neither this thread nor
  /// another holder of the mutex blocks once the call has finished.
  template <class Result>
  nb::object take(basic_request<Result>& finished) {
    const std::lock_guard lock(mutex_);
    if constexpr (std::is_void_v<Result>) {
      finished.wait();
      return nb::none();
    } else {
      return to_python(finished.wait());
    }
  }

  static nb::object to_python(int rank) { return nb::int_(rank); }
  static nb::object to_python(const std::string& bytes) {
    return nb::bytes(bytes.data(), bytes.size());
  }
  [[nodiscard]] nb::object to_python(any_tensor values) const {
    return exported(std::move(values), gpu_);
  }

  [[nodiscard]] nb::object to_python(alltoall_result<void, any_space> result) const {
    return nb::make_tuple(exported(std::move(result.values), gpu_), result.splits);
  }

  template <class Each>
  [[nodiscard]] nb::object to_python(std::vector<Each> all) const {
    nb::list converted;
    for (Each& each : all) {
      converted.append(to_python(std::move(each)));
    }
    return converted;
  }

  borrowed_tensors tensors_;  // They are declared before the request, so that they outlive it.
  any_request request_;
  int gpu_;
  nb::object result_;
  std::mutex mutex_;  // Only one thread at a time may use a request.
};

}  // namespace hvcore::python
