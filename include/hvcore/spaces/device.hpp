// A rank's GPU as the engine sees it. The GPU backends implement this; the core has no CUDA in it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <hvcore/space.hpp>
#include <hvcore/spaces/data_link.hpp>
#include <hvcore/spaces/workspace.hpp>
#include <hvcore/support/function_ref.hpp>
#include <hvcore/support/owned.hpp>
#include <hvcore/tensor.hpp>

namespace hvcore::detail {

/// All that the collectives need in one space. `backend_properties` explains the sizes.
struct data_path {
  data_link* link = nullptr;
  workspace* work = nullptr;
  std::size_t transfer_size = 0;
  std::size_t pack_size = 0;
};

/// A place in a caller's stream.
class stream_mark {
 public:
  stream_mark() = default;
  stream_mark(const stream_mark&) = delete;
  stream_mark& operator=(const stream_mark&) = delete;
  virtual ~stream_mark() = default;
};

/// Batches are numbered from 1 as they are queued, and finish in that order.
using ticket = std::uint64_t;

/// Row `r` of the output is the reduction of the rows `order[starts[r]]` to before
/// `order[starts[r + 1]]`. The two lists are in host memory.
struct row_sums {
  const std::byte* rows;
  std::size_t row_length;
  std::span<const std::size_t> order;
  std::span<const std::size_t> starts;
  std::byte* output;
};

class device {
 public:
  device() = default;
  device(const device&) = delete;
  device& operator=(const device&) = delete;
  virtual ~device() = default;

  // ---- For any thread ----

  [[nodiscard]] virtual int ordinal() const = 0;

  /// Makes it the calling thread's current device.
  virtual void bind_thread() const noexcept = 0;

  /// Throws usage_error if `pointer` is not in the space that its view claims.
  virtual void check_pointer(const void* pointer, bool on_device) const = 0;

  /// Sets `mark`, which it makes if need be, to where `producer` stands. Throws usage_error.
  virtual void mark(owned<stream_mark>& mark, cuda_stream producer) = 0;

  virtual ticket last_batch() = 0;

  /// Stays false for a batch that close() gave up on.
  virtual bool has_finished(ticket batch) = 0;

  /// Returns when the batch has finished, or after a moment that grows with `waited`.
  virtual void wait_briefly(ticket batch, seconds waited) = 0;

  /// Makes `consumer` wait for a batch.
  virtual void order_after(ticket batch, cuda_stream consumer) = 0;

  /// These wait for the GPU, but not for any batch. Either side of a copy may be host memory.
  virtual owned<device_memory> allocate_now(std::size_t size) = 0;
  virtual void copy_now(void* to, const void* from, std::size_t size) = 0;
  virtual void sum_rows_now(const reduction& how, const row_sums& job) = 0;

  // ---- For the driver ----

  virtual data_path path() = 0;

  /// Collective. Memory for a fusion buffer.
  virtual shared_block allocate_shared(std::size_t size) = 0;

  /// Queues a batch: `work` may use path() and the next two. `kind` and `name` are for reports.
  virtual ticket run(std::string_view kind, std::string_view name, function_ref<void()> work) = 0;
  virtual void follow(const stream_mark& mark) = 0;
  virtual owned<device_memory> allocate(std::size_t size) = 0;

  /// Returns whether batches may be unfinished. Logs a stall, and throws if they have failed, a
  /// rank is lost, or they are overdue. Cheap to call often.
  virtual bool watch() = 0;

  /// Gives up on what is unfinished. Only the calls for any thread may follow.
  virtual void close(const failure& cause, bool is_orderly) noexcept = 0;
};

/// What a device is built on. All of it outlives the device's close().
struct device_context {
  const backend_context& backend;
  const backend_properties& host_properties;
  data_link& host;
};

/// A backend that takes tensors in cuda_space too. connect_device() is collective.
template <class B>
concept device_backend = requires(B b, const device_context& context) {
  { b.connect_device(context) } -> std::same_as<owned<device>>;
};

}  // namespace hvcore::detail
