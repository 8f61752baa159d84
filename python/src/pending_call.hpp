// The object through which Python waits for a call and gets its result.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <hvcore/hvcore.hpp>

#include "arrays.hpp"
#include "completion_queue.hpp"
#include "released_gil.hpp"

namespace hvcore::python {

using any_request =
    std::variant<request, basic_request<int>, basic_request<std::string>,
                 basic_request<std::vector<std::string>>, basic_request<std::vector<any_tensor>>,
                 basic_request<alltoall_result<void, any_space>>, basic_request<any_tensor>,
                 basic_request<recv_result<any_tensor>>, basic_request<std::vector<std::size_t>>>;

/// Python names a CUDA stream by its address.
using stream_address = std::uintptr_t;

inline cuda_stream stream_at(stream_address address) {
  return reinterpret_cast<cuda_stream>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// A wait runs Python's signal handlers this often.
inline constexpr seconds signal_interval{0.05};

/// Keeps the calls whose Python objects have died before the calls finished. That happens if Ctrl-C
/// comes just as a call is returned. Destroying such a request would block, with the GIL held.
/// The GIL guards the list.
class orphaned_calls {
 public:
  /// Takes over both arguments, unless the request can be destroyed at once.
  static void adopt_if_pending(borrowed_tensors& tensors, any_request& request) {
    if (is_pending(request)) {
      all().push_back({std::move(tensors), std::move(request)});
    }
  }

  /// Frees the tensors and the names of the calls that have finished since.
  static void sweep() {
    if (all().empty()) {
      return;
    }
    std::list<orphan> finished;  // Freeing a tensor may run Python code, which may come back here.
    for (auto next = all().begin(); next != all().end();) {
      if (const auto each = next++; !is_pending(each->request)) {
        finished.splice(finished.end(), all(), each);
      }
    }
  }

 private:
  struct orphan {
    borrowed_tensors tensors;
    any_request request;
  };

  /// The list is never destroyed, because that would happen after the interpreter has ended.
  static std::list<orphan>& all() {
    static auto* const list = new std::list<orphan>();
    return *list;
  }

  static bool is_pending(any_request& request) try {
    return !std::visit(
        [](auto& each) { return detail::request_access::wait_until_queued(each, seconds::zero()); },
        request);
  } catch (const usage_error&) {
    return false;  // This thread may not use the communicator, so the destructor will not wait.
  }
};

/// Holds a request of any kind, and the tensors that it uses. The caller must hold the GIL, which
/// is released while the request is polled or waited for. Python's signal handlers run during a
/// wait. If one of them raises an exception, the call stays pending.
class pending_call {
 public:
  pending_call(borrowed_tensors tensors, any_request started, bool has_finished)
      : gpu_(tensors.gpu()),
        tensors_(std::move(tensors)),
        request_(std::move(started)),
        has_finished_(has_finished) {}

  pending_call(const pending_call&) = delete;
  pending_call& operator=(const pending_call&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): without memory, the process cannot go on safely.
  ~pending_call() {
    if (!has_finished_ && !listener_) {
      orphaned_calls::adopt_if_pending(tensors_, request_);
    }
  }

  /// Returns the GPU of the call's tensors.
  [[nodiscard]] std::optional<int> gpu() const { return gpu_; }

  /// Returns whether the call is known to have finished, without asking the engine.
  [[nodiscard]] bool has_finished() const { return has_finished_; }

  /// Waits for about `limit` seconds at most. Returns whether the call has finished, with or
  /// without an error.
  bool wait_for(double limit) {
    const auto has_ended = [](auto& each, seconds slice) { return each.wait_for(slice); };
    if (!has_finished_ && await(seconds(limit), has_ended)) {
      has_finished_ = true;
    }
    return has_finished_;
  }

  /// Is like wait_for(), but the call's work only has to be queued on the GPU.
  bool wait_until_queued(double limit) {
    return await(seconds(limit),
                 [](auto& each, seconds slice) { return access::wait_until_queued(each, slice); });
  }

  /// Returns whether the call has finished. Throws its error if it has failed.
  bool test() {
    if (has_finished_) {
      return use_finished([](auto& each) { return each.test(); });
    }
    if (try_use(seconds::zero(), [](auto& each) { return each.test(); })) {
      has_finished_ = true;
    }
    return has_finished_;
  }

  /// Waits for the call and returns its result.
  nb::object wait() {
    wait_for(for_ever);
    test();
    const nb::object taken = result();
    tensors_ = {};
    return taken;
  }

  /// Is like wait(), but returns when the work is queued, and makes a stream wait for it.
  nb::object wait_on_stream(stream_address stream) {
    wait_until_queued(for_ever);
    use([=](auto& each) { access::order_after(each, stream_at(stream)); });
    return result();
  }

  /// Puts `tag` in `queue` when the call has finished on the host. A call has only one queue.
  void notify(std::shared_ptr<completion_queue> queue, completion_queue::tag tag) {
    if (!listener_) {
      listener_.emplace(std::move(queue));
    }
    listener_->add(tag);
    use([&](auto& each) { access::notify(each, *listener_); });
  }

  /// Drops the result that a wait has returned. Later waits return None.
  void forget_result() { result_ = nb::none(); }

 private:
  using access = detail::request_access;

  static constexpr double for_ever = std::numeric_limits<double>::infinity();

  template <class Action>
  void use(Action action) {
    const released_gil unlocked;
    const std::lock_guard lock(mutex_);
    std::visit(action, request_);
  }

  /// Returns false if another thread keeps the request for longer than `limit`.
  template <class Action>
  bool try_use(seconds limit, Action action) {
    const released_gil unlocked;
    const std::unique_lock lock(mutex_, limit);
    return lock && std::visit(action, request_);
  }

  /// The GIL stays held. No holder of the mutex needs it, or blocks once the call has finished.
  template <class Action>
  std::invoke_result_t<Action, request&> use_finished(Action action) {
    const std::lock_guard lock(mutex_);
    return std::visit(action, request_);
  }

  /// Calls `is_done(request, slice)` until it returns true or `limit` has passed.
  template <class IsDone>
  bool await(seconds limit, IsDone is_done) {
    const auto start = std::chrono::steady_clock::now();
    for (seconds left = limit;;) {
      const seconds slice = std::min(left, signal_interval);
      if (try_use(slice, [&](auto& each) { return is_done(each, slice); })) {
        return true;
      }
      left = limit - (std::chrono::steady_clock::now() - start);
      if (left <= seconds::zero()) {
        return false;
      }
      if (PyErr_CheckSignals() != 0) {
        throw nb::python_error();
      }
    }
  }

  nb::object result() {
    if (!result_.is_valid()) {
      result_ = use_finished([](auto& each) { return take(each); });
    }
    return result_;
  }

  template <class Result>
  static nb::object take(basic_request<Result>& finished) {
    if constexpr (std::is_void_v<Result>) {
      return nb::none();
    } else if constexpr (std::same_as<Result, any_tensor>) {
      // Python expects every result that has new tensors to be a sequence that starts with them.
      return nb::make_tuple(exported(access::take(finished)));
    } else {
      return to_python(access::take(finished));
    }
  }

  static nb::object to_python(int rank) { return nb::int_(rank); }
  static nb::object to_python(std::size_t rows) { return nb::int_(rows); }
  static nb::object to_python(const std::string& bytes) {
    return nb::bytes(bytes.data(), bytes.size());
  }
  static nb::object to_python(any_tensor values) { return exported(std::move(values)); }

  static nb::object to_python(alltoall_result<void, any_space> result) {
    return nb::make_tuple(exported(std::move(result.values)), result.splits);
  }

  static nb::object to_python(recv_result<any_tensor> result) {
    return nb::make_tuple(exported(std::move(result.values)), result.sender);
  }

  template <class Each>
  static nb::object to_python(std::vector<Each> all) {
    nb::list converted;
    for (Each& each : all) {
      converted.append(to_python(std::move(each)));
    }
    return converted;
  }

  std::optional<int> gpu_;
  // These two are declared before the request, so that they outlive it.
  borrowed_tensors tensors_;
  std::optional<completion_queue::listener> listener_;
  any_request request_;
  std::timed_mutex mutex_;  // Only one thread at a time may use a request.
  bool has_finished_;       // The GIL guards this and the next.
  nb::object result_;
};

inline void bind_pending_call(nb::module_& module) {
  nb::class_<completion_queue>(module, "CompletionQueue")
      .def(nb::new_([] { return std::make_shared<completion_queue>(); }))
      .def("take", &completion_queue::take, nb::call_guard<released_gil>());
  nb::class_<pending_call>(module, "Call")
      .def_prop_ro("has_finished", &pending_call::has_finished)
      .def("wait", &pending_call::wait)
      .def("wait_for", &pending_call::wait_for)
      .def("wait_until_queued", &pending_call::wait_until_queued)
      .def("wait_on_stream", &pending_call::wait_on_stream)
      .def("notify", &pending_call::notify)
      .def("forget_result", &pending_call::forget_result)
      .def("gpu", &pending_call::gpu)
      .def("test", &pending_call::test)
      .def("is_finished", [](pending_call& call) { return call.wait_for(0); });
}

}  // namespace hvcore::python
