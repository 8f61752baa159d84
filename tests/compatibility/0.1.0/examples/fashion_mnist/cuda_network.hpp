#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "model.hpp"

namespace fashion {

/// Element (row, column) is at `row * down + column * across`.
struct matrix_ref {
  float* data;
  std::size_t down;
  std::size_t across;

  __device__ float& operator()(std::size_t row, std::size_t column) const {
    return data[row * down + column * across];
  }

  [[nodiscard]] matrix_ref transposed() const { return {data, across, down}; }
};

// The steps, each for one element or example. They are plain, not fast.

struct affine_step {
  __device__ void operator()(std::size_t index) const {
    const std::size_t row = index % rows;
    float sum = bias != nullptr ? bias[row] : 0;
    for (std::size_t k = 0; k < inner; ++k) {
      sum += left(row, k) * right(k, index / rows);
    }
    output[index] = (rectifies && sum < 0) || (gate != nullptr && gate[index] <= 0) ? 0 : sum;
  }

  float* output;
  std::size_t rows;
  std::size_t inner;
  matrix_ref left;
  matrix_ref right;
  const float* bias = nullptr;
  bool rectifies = false;
  const float* gate = nullptr;  ///< The output is zero where this is not positive.
};

struct row_sum_step {
  __device__ void operator()(std::size_t row) const {
    output[row] = 0;
    for (std::size_t column = 0; column < columns; ++column) {
      output[row] += input(row, column);
    }
  }

  float* output;
  matrix_ref input;
  std::size_t columns;
};

struct softmax_step {
  __device__ void operator()(std::size_t example) const {
    const float* const own = logits + example * classes;
    const auto label = static_cast<std::size_t>(labels[example]);
    std::size_t guess = 0;
    for (std::size_t k = 0; k < classes; ++k) {
      guess = own[k] > own[guess] ? k : guess;
    }
    float total = 0;
    for (std::size_t k = 0; k < classes; ++k) {
      total += expf(own[k] - own[guess]);
    }
    for (std::size_t k = 0; k < classes; ++k) {
      error[example * classes + k] = expf(own[k] - own[guess]) / total - (k == label ? 1.0F : 0.0F);
    }
    scores[2 * example] = logf(total) - (own[label] - own[guess]);
    scores[2 * example + 1] = guess == label ? 1 : 0;
  }

  const float* logits;
  const float* labels;
  float* error;
  float* scores;
};

struct descent_step {
  __device__ void operator()(std::size_t index) const {
    velocity[index] = momentum * velocity[index] + gradient[index];
    value[index] -= learning_rate * velocity[index];
  }

  float* value;
  float* velocity;
  const float* gradient;
  float learning_rate;
};

template <class Step>
__global__ void run_step(Step step, std::size_t count) {
  const std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) {
    step(index);
  }
}

inline void check(cudaError_t code) {
  if (code != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(code));
  }
}

/// A `network` on the current GPU. All its work is queued on one stream.
class cuda_network {
 public:
  using space = hvcore::cuda_space;
  using view = hvcore::tensor_view<float, space>;

  explicit cuda_network(const parameter_set<space>& parameters) : parameters_(parameters) {
    cudaStream_t made = nullptr;
    check(cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, 0));
    stream_.reset(made);
  }

  [[nodiscard]] hvcore::cuda_stream stream() const { return stream_.get(); }

  void write(const view& to, const std::vector<float>& values) const {
    check(cudaMemcpyAsync(to.data(), values.data(), to.size_bytes(), cudaMemcpyDefault, stream()));
  }

  [[nodiscard]] std::vector<float> read(const view& from) const {
    std::vector<float> values(from.size());
    check(cudaMemcpyAsync(values.data(), from.data(), from.size_bytes(), cudaMemcpyDefault,
                          stream()));
    check(cudaStreamSynchronize(stream()));
    return values;
  }

  score forward(const dataset& data, std::span<const std::size_t> examples) {
    upload(data, examples);
    for (std::size_t layer = 0; layer < depth; ++layer) {
      const std::size_t rows = layer_widths[layer + 1];
      run(rows * count_, affine_step{activations_[layer + 1], rows, layer_widths[layer],
                                     weights(layer), by_columns(activations_[layer], layer),
                                     parameters_.bias(layer).value.data(), layer + 1 < depth});
    }
    run(count_, softmax_step{activations_[depth], labels_, errors_[depth], scores_});
    const std::vector<float> scores = read({scores_, 2 * count_});
    score total;
    for (std::size_t example = 0; example < count_; ++example) {
      total = {total.loss + scores[2 * example], total.correct + scores[2 * example + 1]};
    }
    return total;
  }

  template <class Ready>
  void backward(Ready ready) {
    for (std::size_t layer = depth; layer-- > 0;) {
      const std::size_t inputs = layer_widths[layer];
      const std::size_t outputs = layer_widths[layer + 1];
      const matrix_ref error = by_columns(errors_[layer + 1], layer + 1);
      run(outputs, row_sum_step{parameters_.bias(layer).gradient.data(), error, count_});
      ready(parameters_.bias(layer));
      run(outputs * inputs,
          affine_step{parameters_.weight(layer).gradient.data(), outputs, count_, error,
                      by_columns(activations_[layer], layer).transposed()});
      ready(parameters_.weight(layer));
      if (layer > 0) {
        run(inputs * count_,
            affine_step{errors_[layer], inputs, outputs, weights(layer).transposed(), error,
                        nullptr, false, activations_[layer]});
      }
    }
  }

  void update(float learning_rate) {
    for (const parameter<space>& each : parameters_.all()) {
      run(each.value.size(), descent_step{each.value.data(), each.velocity.data(),
                                          each.gradient.data(), learning_rate});
    }
  }

 private:
  static matrix_ref by_columns(float* data, std::size_t layer) {
    return {data, 1, layer_widths[layer]};
  }

  [[nodiscard]] matrix_ref weights(std::size_t layer) const {
    return by_columns(parameters_.weight(layer).value.data(), layer + 1);
  }

  template <class Step>
  void run(std::size_t count, const Step& step) const {
    cudaLaunchConfig_t config{};
    config.blockDim = dim3(256);
    config.gridDim = dim3(static_cast<unsigned>(count / 256 + 1));
    config.stream = stream();
    check(cudaLaunchKernelEx(&config, run_step<Step>, step, count));
  }

  void upload(const dataset& data, std::span<const std::size_t> examples) {
    count_ = examples.size();
    if (count_ >= capacity_) {
      reserve(count_ + 1);
    }
    std::vector<float> images;
    std::vector<float> labels;
    for (const std::size_t example : examples) {
      for (const std::uint8_t pixel : std::span(data.images).subspan(example * pixels, pixels)) {
        images.push_back(static_cast<float>(pixel) / 255);
      }
      labels.push_back(data.labels[example]);
    }
    write({activations_[0], images.size()}, images);
    write({labels_, labels.size()}, labels);
  }

  void reserve(std::size_t examples) {
    capacity_ = examples;
    memory_.clear();
    const auto allocate = [&](std::size_t floats_each) {
      void* data = nullptr;
      check(cudaMalloc(&data, floats_each * examples * sizeof(float)));
      return static_cast<float*>(memory_.emplace_back(data, cudaFree).get());
    };
    for (std::size_t layer = 0; layer <= depth; ++layer) {
      activations_[layer] = allocate(layer_widths[layer]);
      errors_[layer] = layer != 0 ? allocate(layer_widths[layer]) : nullptr;
    }
    labels_ = allocate(1);
    scores_ = allocate(2);
  }

  const parameter_set<space>& parameters_;
  std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> stream_{nullptr, cudaStreamDestroy};
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> memory_;
  std::size_t capacity_ = 0;
  std::size_t count_ = 0;
  std::array<float*, depth + 1> activations_{};
  std::array<float*, depth + 1> errors_{};
  float* labels_ = nullptr;
  float* scores_ = nullptr;
};

}  // namespace fashion
