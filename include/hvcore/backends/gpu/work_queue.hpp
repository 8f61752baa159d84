#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include <hvcore/cuda/adasum.hpp>
#include <hvcore/cuda/copy.hpp>
#include <hvcore/cuda/memory.hpp>
#include <hvcore/cuda/reduce.hpp>
#include <hvcore/cuda/strided.hpp>
#include <hvcore/spaces/workspace.hpp>

namespace HVCORE_CUDA_NAMESPACE {

static_assert(place_list::capacity == max_scattered_inputs);

/// A communicator's stream, and the engine's work on it. Everything goes through this one stream,
/// which is why scratch memory can be reused, and replaced, without waiting. The device is current.
class work_queue final : public workspace {
 public:
  explicit work_queue(int device) : device_(device) { load_kernels(); }

  /// For queueing other work: the copies collected so far go first.
  cudaStream_t stream() {
    copies_.flush();
    return stream_.get();
  }

  /// For any thread, to mark or query what has been launched.
  [[nodiscard]] const shared_stream& handle() const { return stream_; }

  std::byte* reserve(scratch which, std::size_t size) override {
    buffer& chosen = buffers_[static_cast<std::size_t>(which)];
    if (size > chosen.capacity || !chosen.memory) {
      copies_.flush();
      chosen.capacity = 0;
      // What is fused varies from step to step, so leave room.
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
                          packed, stream());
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
    const place_list places(inputs.size(), [&](std::size_t i) { return inputs[i] - inputs[0]; });
    launch_reduce(how, places, {}, {inputs[0], output, count}, stream());
  }

  void dot(const vector_pair& pair, std::byte* products) override {
    launch_dot({pair.type, pair.a, pair.b, pair.count},
               reinterpret_cast<dot_products*>(partial_sums_.get()),
               reinterpret_cast<dot_products*>(products), stream());
  }

  void adasum(const vector_pair& pair, const std::byte* products, std::size_t parts,
              std::size_t stride) override {
    const adasum_method method = adasum_of(pair.type);
    run_table table;
    table.add({pair.b, pair.a, pair.count}, method.width);
    launch(method.combine, table.tiles(), stream(), table,
           {reinterpret_cast<const dot_products*>(products), parts, stride / sizeof(dot_products)});
  }

 private:
  static constexpr std::size_t most_rounded = std::size_t{64} << 20;

  struct buffer {
    std::optional<pooled_memory> memory;
    std::size_t capacity = 0;
  };

  void collect(copy_direction direction, const run& next, const copy_method& method) {
    if (std::exchange(direction_, direction) != direction) {
      copies_.flush();
    }
    copies_.add(next, method);
  }

  /// Loading one later could wait for a kernel that is itself waiting for another rank.
  static void load_kernels() {
    preload(copy_method().kernel);
    preload(&total_dot_products<>);
    for (std::size_t unit = 1; unit <= vector_size; unit *= 2) {
      preload(strided_kernel(unit));
    }
    for (int index = 0; index < static_cast<int>(element_type::boolean); ++index) {
      const auto type = static_cast<element_type>(index);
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
    for (const element_type other : {element_type::float16, element_type::bfloat16,
                                     element_type::float32, element_type::float64}) {
      if (const auto kernel = converting(type, other, {}).kernel) {
        preload(kernel);
      }
    }
  }

  int device_;
  shared_stream stream_ = make_stream();
  copy_batch copies_{stream_.get()};
  copy_direction direction_ = copy_direction::gather;
  std::array<buffer, scratch_count> buffers_;
  pooled_memory partial_sums_{max_partial_sums * sizeof(dot_products), device_, stream_};
};

}  // namespace HVCORE_CUDA_NAMESPACE
