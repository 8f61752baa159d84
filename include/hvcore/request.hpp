// A request stands for a collective that is in progress.
#pragma once

#include <concepts>
#include <exception>
#include <memory>
#include <type_traits>
#include <utility>

#include <hvcore/detail/interface/engine_api.hpp>
#include <hvcore/fwd.hpp>
#include <hvcore/tensor.hpp>
#include <hvcore/version.hpp>

namespace hvcore {
namespace detail {

struct request_access;

}  // namespace detail

/// A collective in progress, which will yield a `Result`. It is move-only, and one thread at a time
/// may use it.
///
/// The call's tensors must stay alive and untouched, and its name stays in use, until wait()
/// returns, test() returns true or the request is destroyed. A request may outlive its
/// communicator. If it is still pending when the communicator ends, it fails.
// The calls that return a request are [[nodiscard]]. On the class, the attribute would make nvcc
// warn at every assignment.
template <class Result>
class basic_request {
 public:
  /// Makes a request for no collective, which counts as finished.
  basic_request() = default;

  /// Only a communicator calls this. `outputs` is null or a `detail::typed_output<Result>`.
  basic_request(std::shared_ptr<detail::engine> engine, const detail::call& call,
                std::unique_ptr<detail::output_allocator> outputs)
      : engine_(std::move(engine)),
        outputs_(std::move(outputs)),
        operation_(&detail::engine_api::start(*engine_, call)) {}

  basic_request(basic_request&& other) noexcept
      : engine_(std::move(other.engine_)),
        outputs_(std::move(other.outputs_)),
        operation_(std::exchange(other.operation_, nullptr)),
        failure_(std::move(other.failure_)),
        last_batch_(std::exchange(other.last_batch_, 0)) {}

  /// Disposes of the previous collective as the destructor does.
  basic_request& operator=(basic_request&& other) noexcept {
    basic_request(std::move(other)).swap(*this);
    return *this;
  }

  /// Waits for an unfinished collective, and logs its error. While an exception is propagating, or
  /// in exit() with a status other than 0, it waits only one second and then shuts the communicator
  /// down. In both cases hvcore no longer uses the tensors when the destructor returns. Like any
  /// other call of the communicator, it must not run inside an allocator or a log sink.
  [[gnu::noinline]] ~basic_request() {
    if (operation_ != nullptr) {
      detail::engine_api::drop(*engine_, *operation_);
    }
  }

  /// Waits for the collective and returns its result, or throws its error. The result can be taken
  /// only once, but an error is thrown every time.
  Result wait() {
    finish(nullptr);
    return take();
  }

  /// Is like wait(), but for GPU tensors it returns as soon as the work is queued on the GPU, and
  /// makes the stream `consumer` wait for that work. Until the work has finished, use the tensors
  /// only on that stream. A later wait() or test() still reports whether the GPU has finished or
  /// failed.
  Result wait(cuda_stream consumer) {
    finish(outputs_ && outputs_->reads_outputs ? nullptr : &consumer);
    if (outputs_) {
      outputs_->stream = consumer;
    }
    return take();
  }

  /// Returns whether the collective has finished, and throws its error if it has failed. It never
  /// waits for another rank to make the call.
  ///
  /// Without the progress thread, test() announces the call to the other ranks, which may then
  /// block until this rank calls hvcore again. So do not block on anything that needs those ranks
  /// between test() and wait().
  bool test() {
    if (operation_ != nullptr) {
      if (!detail::engine_api::test(*engine_, *operation_)) {
        return false;
      }
    } else if (last_batch_ != 0 && !detail::engine_api::test_gpu(*engine_, last_batch_)) {
      return false;
    }
    finish(nullptr);
    return true;
  }

  /// Waits for at most about `limit`, and returns whether wait() would now return or throw at once.
  /// If a transfer has begun, this completes it, even if that takes longer.
  [[nodiscard]] bool wait_for(seconds limit) {
    if (operation_ == nullptr && last_batch_ == 0) {
      return true;
    }
    return detail::engine_api::wait_for(*engine_, operation_, last_batch_, limit);
  }

 private:
  friend struct detail::request_access;

  void swap(basic_request& other) noexcept {
    engine_.swap(other.engine_);
    std::swap(outputs_, other.outputs_);
    std::swap(operation_, other.operation_);
    std::swap(failure_, other.failure_);
    std::swap(last_batch_, other.last_batch_);
  }

  Result take() {
    if constexpr (!std::is_void_v<Result>) {
      if (!outputs_) {
        detail::raise<usage_error>({"the request has no result, or it has been taken"});
      }
      const auto outputs = std::move(outputs_);
      return static_cast<detail::typed_output<Result>&>(*outputs).take();
    }
  }

  void finish(const cuda_stream* consumer) {
    if (operation_ != nullptr) {
      failure_ = detail::engine_api::wait(*engine_, *operation_, last_batch_);
      operation_ = nullptr;
    }
    if (failure_) {
      failure_->raise();
    }
    if (last_batch_ != 0) {
      detail::engine_api::wait_for_gpu(*engine_, last_batch_, consumer);
    }
    if (outputs_ && outputs_->thrown) {
      std::rethrow_exception(outputs_->thrown);
    }
  }

  std::shared_ptr<detail::engine> engine_;
  std::unique_ptr<detail::output_allocator> outputs_;
  detail::operation* operation_ = nullptr;
  std::unique_ptr<failure> failure_;
  detail::ticket last_batch_ = 0;
};

namespace detail {

/// What a language binding needs of a request, since it must handle signals while it waits.
struct request_access {
  /// Makes a blocking call in host memory, but returns after about `limit` if it has not finished.
  template <class Result>
  static basic_request<Result> start_blocking(std::shared_ptr<engine> target, const call& request,
                                              std::unique_ptr<output_allocator> outputs,
                                              seconds limit) {
    basic_request<Result> made;
    made.engine_ = std::move(target);
    made.outputs_ = std::move(outputs);
    made.operation_ = engine_api::start_blocking(*made.engine_, request, limit);
    return made;
  }

  /// Has `listener` told when the call has finished on the host. It must outlive the request.
  template <class Result>
  static void notify(basic_request<Result>& request, completion_listener& listener) {
    engine_api::notify(*request.engine_, request.operation_, listener);
  }

  /// Waits for at most about `limit`, and returns whether the call has been queued or has failed.
  template <class Result>
  static bool wait_until_queued(basic_request<Result>& request, seconds limit) {
    return request.operation_ == nullptr ||
           engine_api::wait_until_queued(*request.engine_, *request.operation_, limit);
  }

  /// Does what wait(consumer) does, but leaves any result in the request.
  template <class Result>
  static void order_after(basic_request<Result>& request, cuda_stream consumer) {
    request.finish(&consumer);
    if (request.outputs_) {
      request.outputs_->stream = consumer;
    }
  }

  /// Returns the result after order_after() or a finished wait.
  template <class Result>
  static Result take(basic_request<Result>& request) {
    return request.take();
  }
};

}  // namespace detail

/// Waits for every request in a range, on `stream` if one is given, and then throws the first
/// error.
///
/// A plain loop of wait() would leave requests pending while that error propagates, and their
/// destructors could then end the communicator. This function leaves none.
template <class Requests, std::convertible_to<cuda_stream>... Consumer>
void wait_all(Requests& requests, const Consumer&... stream) {
  std::exception_ptr first;
  for (auto& each : requests) {
    try {
      each.wait(stream...);
    } catch (...) {
      first = first ? first : std::current_exception();
    }
  }
  if (first) {
    std::rethrow_exception(first);
  }
}

}  // namespace hvcore
