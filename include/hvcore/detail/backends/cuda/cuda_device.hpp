// Implements the engine's interface to a GPU with the CUDA runtime.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include <hvcore/detail/backends/cuda/device_ops.hpp>
#include <hvcore/detail/backends/cuda/event_ring.hpp>
#include <hvcore/detail/backends/cuda/gpu_watchdog.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// An NVTX range, which shows a batch in profilers for as long as it is being queued.
class profiler_range {
 public:
  profiler_range(std::string_view kind, std::string_view name) {
    std::array<char, 128> label{"hvcore "};
    std::size_t size = std::string_view(label.data()).size();
    for (const std::string_view part : {kind, std::string_view(" "), name}) {
      size += part.copy(&label[size], label.size() - 1 - size);
    }
    nvtxRangePushA(label.data());
  }

  profiler_range(const profiler_range&) = delete;
  profiler_range& operator=(const profiler_range&) = delete;
  ~profiler_range() { nvtxRangePop(); }
};

/// Returns `wanted`, or else assigns the visible GPUs to the local ranks round robin. Throws
/// backend_error if there is no such GPU.
inline int choose_device(std::optional<int> wanted, int local_rank) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a GPU (are a driver and a device present, and visible?)");
  if (count == 0 || (wanted && (*wanted < 0 || *wanted >= count))) {
    raise<backend_error>({"cannot find GPU ", wanted.value_or(0), ": ", count, " are visible"});
  }
  return wanted.value_or(local_rank % count);
}

/// Owns a communicator's streams, its device_ops and the record of its batches. The contracts of
/// the members are in <hvcore/detail/transport/device.hpp>.
class cuda_device final : public device {
 public:
  /// All ranks construct theirs together. If a rank cannot use its GPU, all throw backend_error.
  cuda_device(host_group group, std::optional<int> wanted, ops_factory make_ops)
      : group_(std::move(group)) {
    group_.all_or_none<backend_error>([&] {
      ordinal_ = choose_device(wanted, group_.place().local_rank);
      const device_scope scope(ordinal_);
      idle_stream_ = make_stream();
      work_ = std::make_unique<cuda_workspace>(ordinal_);
    });
    const device_scope scope(ordinal_);
    ops_ = make_ops({group_, *work_, ordinal_, idle_stream_.get()});
    work_->throttle().wait_with([this](const unique_event& event) { await(event); });
  }

  [[nodiscard]] int ordinal() const override { return ordinal_; }
  void bind_thread() const noexcept override { cudaSetDevice(ordinal_); }

  [[nodiscard]] bool cancels_work() const override { return ops_->cancels_work(); }

  void await_stop(seconds limit) override {
    const device_scope scope(ordinal_);
    for (const clock::time_point start = clock::now(); !has_stopped() || ops_->is_closing();) {
      const seconds waited = clock::now() - start;
      if (exceeds(waited, limit)) {
        raise<timeout_error>({"rank ", group_.place().rank,
                              " cannot go on: its GPU still holds work ",
                              "of the ended communicator after ", seconds_text(waited.count()),
                              ". The limit is config::start_timeout (HVCORE_START_TIMEOUT)."});
      }
      gpu_backoff.rest(waited);
    }
  }

  void check_pointer(const void* pointer, bool on_device) const override {
    const device_scope scope(ordinal_);
    cudaPointerAttributes found{};
    check<usage_error>(cudaPointerGetAttributes(&found, pointer), "inspect a tensor's pointer");
    const bool is_device = found.type == cudaMemoryTypeDevice;
    if (found.type != cudaMemoryTypeManaged && is_device != on_device) {
      raise<usage_error>({"a view in ", on_device ? "cuda_space" : "host_space", " points to ",
                          space_name(is_device)});
    }
    if (is_device && found.device != ordinal_) {
      raise<usage_error>(
          {"a tensor is on GPU ", found.device, " but the communicator is on GPU ", ordinal_});
    }
  }

  void mark(std::unique_ptr<stream_mark>& mark, cuda_stream producer) override {
    const device_scope scope(ordinal_);
    if (!mark) {
      mark = std::unique_ptr<stream_mark>(new event_mark);
    }
    reject_if_capturing(producer);
    check<usage_error>(cudaEventRecord(event_of(*mark).get(), explicit_stream(producer)),
                       "use the call's stream (is it of the communicator's GPU?)");
  }

  ticket last_batch() override { return batches_.last(); }

  bool poll_finished(ticket batch) override {
    const device_scope scope(ordinal_);
    return batches_.poll_finished(batch);
  }

  void wait_briefly(ticket batch, seconds waited) override {
    const spin_policy briefly{
        .budget = std::chrono::microseconds(waited < gpu_backoff.yield_for ? 200 : 0),
        .yields = group_.properties().crowded};
    if (!spin_until(briefly, [&] { return poll_finished(batch); })) {
      gpu_backoff.rest(waited);
    }
  }

  void order_after(ticket batch, cuda_stream consumer) override {
    const device_scope scope(ordinal_);
    reject_if_capturing(consumer);
    batches_.order_after(batch, explicit_stream(consumer));
  }

  std::unique_ptr<device_memory> allocate_now(std::size_t size) override {
    const device_scope scope(ordinal_);
    std::unique_ptr<device_memory> memory(new pooled_memory(size, ordinal_, idle_stream_));
    finish_idle_work();
    return memory;
  }

  void copy_now(void* to, const void* from, std::size_t size) override {
    const device_scope scope(ordinal_);
    copy_async(to, from, size, idle_stream_.get());
    finish_idle_work();
  }

  void sum_rows_now(const reduction& how, const row_sums& job) override {
    const device_scope scope(ordinal_);
    const pooled_memory lists(job.order.size_bytes() + job.starts.size_bytes(), ordinal_,
                              idle_stream_);
    auto* const order = reinterpret_cast<std::size_t*>(lists.get());
    std::size_t* const starts = order + job.order.size();
    copy_async(order, job.order.data(), job.order.size_bytes(), idle_stream_.get());
    copy_async(starts, job.starts.data(), job.starts.size_bytes(), idle_stream_.get());
    const std::size_t count = (job.starts.size() - 1) * job.row_length;
    launch(row_kernel(how.element.type, scales(how.rule)), blocks_for(count), idle_stream_.get(),
           {rule_for_kernels(how), job.rows, job.row_length, order, starts, job.output, count});
    finish_idle_work();
  }

  data_path path() override {
    return {ops_.get(), work_.get(), ops_->transfer_size(), ops_->pack_size()};
  }

  shared_block allocate_shared(std::size_t size) override {
    const device_scope scope(ordinal_);
    return ops_->allocate(size);
  }

  ticket run(std::string_view kind, std::string_view name, function_ref<void()> work) override {
    const device_scope scope(ordinal_);
    const profiler_range range(kind, name);
    try {
      work();
    } catch (const resource_error& shortage) {
      // A resource_error promises a usable communicator, but the other ranks are in a transfer.
      raise<backend_error>({shortage.what()});
    }
    return batches_.add(kind, name, work_->flushed_stream());
  }

  void follow(const stream_mark& mark) override {
    wait_for(event_of(mark), work_->flushed_stream());
  }

  std::unique_ptr<device_memory> allocate(std::size_t size) override {
    return std::unique_ptr<device_memory>(new pooled_memory(size, ordinal_, work_->handle()));
  }

  bool watch() override {
    if (batches_.may_be_busy() && watchdog_.poll_due()) {
      const device_scope scope(ordinal_);
      watchdog_.inspect(*ops_);
    }
    return batches_.may_be_busy();
  }

  void close(const failure& cause, bool is_orderly) noexcept override {
    const device_scope scope(ordinal_);
    const bool drained = batches_.poll_finished(batches_.last());
    batches_.abandon();
    if (!drained) {
      group_.watch().log(log_level::error, concat({"collectives that were queued on the GPU did "
                                                   "not finish, and their tensors hold rubbish: ",
                                                   cause.what}));
    }
    ops_->close(drained && is_orderly);
    if (!spin_until({.budget = std::chrono::seconds(1), .yields = true},
                    [&] { return has_stopped(); })) {
      group_.watch().log(log_level::error,
                         "the communicator has ended, but work that it queued on the GPU cannot be "
                         "cancelled and may yet write to its tensors");
    }
  }

 private:
  struct event_mark final : stream_mark {
    unique_event event = make_event();
  };

  static const unique_event& event_of(const stream_mark& mark) {
    return static_cast<const event_mark&>(mark).event;
  }

  static void reject_if_capturing(cuda_stream stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check<usage_error>(cudaStreamIsCapturing(explicit_stream(stream), &status), "use the stream");
    if (status != cudaStreamCaptureStatusNone) {
      raise<usage_error>(
          {"the stream is being captured, and a graph cannot hold a negotiated call"});
    }
  }

  /// Waits, in the middle of a batch, for an earlier part of the communicator's stream.
  void await(const unique_event& event) {
    const auto is_reached = [&] {
      if (has_happened(event)) {
        return true;
      }
      ops_->check_health();
      watch();
      return false;
    };
    group_.await(is_reached, {group_.place().rank});
  }

  /// Returns whether the communicator's stream is empty, or has failed.
  [[nodiscard]] bool has_stopped() const {
    const cudaError_t answer = cudaStreamQuery(work_->handle().get());
    return is_complete(answer) || answer != cudaErrorNotReady;
  }

  /// Waits for the idle stream, which holds no collectives and so never waits for another rank.
  void finish_idle_work() const {
    check(cudaStreamSynchronize(idle_stream_.get()), "finish work on the GPU");
  }

  host_group group_;
  int ordinal_ = 0;
  shared_stream idle_stream_;
  std::unique_ptr<cuda_workspace> work_;
  std::unique_ptr<device_ops> ops_;

  event_ring batches_{[this] { return ops_->confirm_success(); }};
  gpu_watchdog watchdog_{group_, batches_};
};

}  // namespace HVCORE_CUDA_NAMESPACE
