// The workspace for tensors in GPU memory.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include <hvcore/detail/backends/cuda/memory.hpp>
#include <hvcore/detail/backends/cuda/stream_throttle.hpp>
#include <hvcore/detail/kernels/cuda/adasum.hpp>
#include <hvcore/detail/kernels/cuda/copy.hpp>
#include <hvcore/detail/kernels/cuda/reduce.hpp>
#include <hvcore/detail/kernels/cuda/strided.hpp>
#include <hvcore/detail/transport/workspace.hpp>

namespace HVCORE_CUDA_NAMESPACE {

static_assert(offset_list::capacity == max_scattered_inputs);

/// Owns a communicator's stream, and queues the engine's local work on it. Because everything goes
/// through this one stream, scratch memory can be reused or replaced without waiting for the GPU.
/// Consecutive copies are collected, and launched as one kernel. Callers must have made the device
/// current.
class cuda_workspace final : public workspace {
 public:
  explicit cuda_workspace(int device) : device_(device) { load_kernels(); }

  /// Launches the copies that have been collected so far.
  void flush_copies() { copies_.flush(); }

  [[nodiscard]] stream_throttle& throttle() { return throttle_; }

  /// Returns the stream, on which new work will run after everything that this has been asked to
  /// do. Call it again for every few operations, because it waits while the stream is nearly full.
  cudaStream_t flushed_stream() {
    flush_copies();
    throttle_.count(stream_.get());
    return stream_.get();
  }

  /// Returns the stream without launching anything. Any thread may use it to mark or query the work
  /// that has been launched.
  [[nodiscard]] const shared_stream& handle() const { return stream_; }

  std::byte* reserve(scratch which, std::size_t size) override {
    buffer& chosen = buffers_[static_cast<std::size_t>(which)];
    if (size > chosen.capacity || !chosen.memory) {
      copies_.flush();
      chosen.capacity = 0;
      // The size of a fused batch varies from step to step, so rounding up saves reallocations.
      const std::size_t capacity = size > most_rounded ? size : std::bit_ceil(size);
      chosen.memory.emplace(capacity, device_, stream_);
      chosen.capacity = capacity;
    }
    return chosen.memory->get();
  }

  void trim(std::size_t size) override {
    copies_.flush();
    for (buffer& each : buffers_) {
      if (each.capacity > 2 * size) {
        each.memory.reset();
        each.capacity = 0;
      }
    }
  }

  void copy(copy_direction direction, const endpoint& tensor, std::size_t element_size,
            std::size_t first, std::size_t count, std::byte* packed) override {
    if (tensor.strided != nullptr) {
      launch_strided_copy(direction, tensor.data, *tensor.strided, element_size, first, count,
                          packed, flushed_stream());
      return;
    }
    std::byte* const own = tensor.data + first * element_size;
    const bool gathers = direction == copy_direction::gather;
    collect(direction, {gathers ? own : packed, gathers ? packed : own, count * element_size}, {});
  }

  void convert(copy_direction direction, const conversion& how, const std::byte* from,
               std::byte* to, std::size_t count) override {
    collect(direction, {from, to, count}, converting(how.from, how.to, {how.factor, how.divisor}));
  }

  void reduce(const reduction& how, std::span<const std::byte* const> inputs, std::byte* output,
              std::size_t count) override {
    const offset_list places(inputs.size(), [&](std::size_t i) { return inputs[i] - inputs[0]; });
    launch_reduce(how, places, {}, {inputs[0], output, count}, flushed_stream());
  }

  void dot(const vector_pair& pair, std::byte* products) override {
    launch_dot({pair.type, pair.a, pair.b, pair.count},
               reinterpret_cast<dot_products*>(partial_sums_.get()),
               reinterpret_cast<dot_products*>(products), flushed_stream());
  }

  void adasum(const vector_pair& pair, const std::byte* products, std::size_t parts,
              std::size_t stride) override {
    const adasum_method method = adasum_of(pair.type);
    run_table table;
    table.add({pair.b, pair.a, pair.count}, method.width);
    launch(method.combine, table.tiles(), flushed_stream(), table,
           {reinterpret_cast<const dot_products*>(products), parts, stride / sizeof(dot_products)});
  }

 private:
  static constexpr std::size_t most_rounded = std::size_t{64} << 20;

  struct buffer {
    std::optional<pooled_memory> memory;
    std::size_t capacity = 0;
  };

  /// A copy in the other direction may depend on the collected ones, and so starts a new launch.
  void collect(copy_direction direction, const run& next, const copy_method& method) {
    if (std::exchange(direction_, direction) != direction || !copies_.has_room_for(method)) {
      flushed_stream();
    }
    copies_.add(next, method);
  }

  /// Loads every kernel in advance. CUDA loads a kernel at its first use and may then wait for the
  /// whole device, which would deadlock if a running kernel were waiting for another rank.
  static void load_kernels() {
    preload(copy_method().kernel);
    preload(&total_dot_products<>);
    for (std::size_t unit = 1; unit <= vector_size; unit *= 2) {
      preload(strided_kernel(unit));
    }
    for (const element_type type : all_element_types) {
      for (const bool scaled : {false, true}) {
        preload(reducing(type, scaled).kernel);
        preload(row_kernel(type, scaled));
      }
      if (is_floating(type)) {
        load_kernels_for_floating(type);
      }
    }
  }

  static void load_kernels_for_floating(element_type type) {
    preload(adasum_of(type).dot);
    preload(adasum_of(type).combine);
    for (const element_type other : all_element_types) {
      if (const auto kernel = is_floating(other) ? converting(type, other, {}).kernel : nullptr) {
        preload(kernel);
      }
    }
  }

  int device_;
  shared_stream stream_ = make_stream();
  stream_throttle throttle_;
  copy_batch copies_{stream_.get()};
  copy_direction direction_ = copy_direction::gather;
  std::array<buffer, scratch_count> buffers_;
  pooled_memory partial_sums_{max_partial_sums * sizeof(dot_products), device_, stream_};
};

}  // namespace HVCORE_CUDA_NAMESPACE
