// A rank's GPU as the engine sees it. The GPU backends implement this interface, so the engine
// itself needs no CUDA.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/transport/collective_ops.hpp>
#include <hvcore/space.hpp>

namespace hvcore::detail {

class device_memory;
class workspace;

/// Everything that a collective needs to run in one memory space. backend_properties explains the
/// two sizes.
struct data_path {
  collective_ops* ops = nullptr;
  workspace* work = nullptr;
  std::size_t transfer_size = 0;
  std::size_t pack_size = 0;
};

/// A position in a caller's stream. In CUDA it is an event.
class stream_mark {
 public:
  stream_mark() = default;
  stream_mark(const stream_mark&) = delete;
  stream_mark& operator=(const stream_mark&) = delete;
  virtual ~stream_mark() = default;
};

/// Identifies a batch, which is the work that one call of device::run() has queued. Batches are
/// numbered from 1 as they are queued, and finish in that order.
using ticket = std::uint64_t;

/// Describes how a sparse allreduce combines rows that have the same index. Row `r` of the output
/// is the reduction of the rows `order[i]`, for `i` from `starts[r]` up to `starts[r + 1]`. The two
/// lists are in host memory.
struct row_sums {
  const std::byte* rows;
  std::size_t row_length;
  std::span<const std::size_t> order;
  std::span<const std::size_t> starts;
  std::byte* output;
};

/// One GPU, with the stream on which a communicator queues its collectives.
class device {
 public:
  device() = default;
  device(const device&) = delete;
  device& operator=(const device&) = delete;
  virtual ~device() = default;

  // ---- Any thread may call these ----

  [[nodiscard]] virtual int ordinal() const = 0;

  /// Makes this GPU the current device of the calling thread.
  virtual void bind_thread() const noexcept = 0;

  /// Whether close() can end work that waits for a lost rank. Only then can the ranks recover.
  [[nodiscard]] virtual bool cancels_work() const = 0;

  /// After close(), waits until the abandoned work can no longer write to any tensor. Throws
  /// timeout_error after `limit`.
  virtual void await_stop(seconds limit) = 0;

  /// Throws usage_error if `pointer` is not in the memory space that its view claims.
  virtual void check_pointer(const void* pointer, bool on_device) const = 0;

  /// Sets `mark` to the end of the work that `producer` holds so far, and creates it first if it is
  /// null. Throws usage_error if the stream cannot be used.
  virtual void mark(std::unique_ptr<stream_mark>& mark, cuda_stream producer) = 0;

  /// Returns the batch that was queued last, or 0 if there has been none.
  virtual ticket last_batch() = 0;

  /// Asks the GPU whether a batch has finished. The answer stays false for a batch that close()
  /// gave up on. This is more than a query: it takes a lock, and may call the check_peers() of the
  /// host backend, which takes that backend's lock and may call MPI.
  virtual bool poll_finished(ticket batch) = 0;

  /// Returns when the batch has finished, or after a pause that grows with `waited`.
  virtual void wait_briefly(ticket batch, seconds waited) = 0;

  /// Makes the stream `consumer` wait for a batch. The calling thread does not wait.
  virtual void order_after(ticket batch, cuda_stream consumer) = 0;

  // The next three return when their own work is done. They use a separate stream, and so do not
  // wait for any batch. Either side of a copy may be in host memory.
  virtual std::unique_ptr<device_memory> allocate_now(std::size_t size) = 0;
  virtual void copy_now(void* to, const void* from, std::size_t size) = 0;
  virtual void sum_rows_now(const reduction& how, const row_sums& job) = 0;

  // ---- Only the thread that holds the progress token may call these ----

  virtual data_path path() = 0;

  /// Returns the memory for a fusion buffer. All ranks call it together.
  virtual shared_block allocate_shared(std::size_t size) = 0;

  /// Queues a batch by calling `work`, which may use path(), follow() and allocate(). `kind` and
  /// `name` label the batch in reports and profilers.
  virtual ticket run(std::string_view kind, std::string_view name, function_ref<void()> work) = 0;

  /// Makes the work that is queued after this call wait for `mark`.
  virtual void follow(const stream_mark& mark) = 0;

  /// Returns memory that the work queued after this call may use.
  virtual std::unique_ptr<device_memory> allocate(std::size_t size) = 0;

  /// Runs the GPU watchdog if it is due, and returns whether any batch may be unfinished. It logs a
  /// stall, and throws if a batch has failed or is overdue, or if a rank is lost. It is cheap
  /// enough to call in a polling loop.
  virtual bool watch() = 0;

  /// Gives up on the unfinished batches. Only the calls that any thread may make can follow.
  virtual void close(const failure& cause, bool is_orderly) noexcept = 0;
};

/// The connected host backend, on which a device is built. All that this refers to stays valid
/// until the device has been closed.
struct device_context {
  const backend_context& backend;
  const backend_properties& host_properties;
  collective_ops& host;
};

/// A backend that also takes tensors in cuda_space. All ranks call connect_device() together.
template <class B>
concept device_backend = requires(B b, const device_context& context) {
  { b.connect_device(context) } -> std::same_as<std::unique_ptr<device>>;
};

}  // namespace hvcore::detail
