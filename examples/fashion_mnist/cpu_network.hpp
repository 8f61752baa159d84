#pragma once

#include <Eigen/Core>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#include "model.hpp"

namespace fashion {

/// Computes the model on the CPU, with Eigen.
class cpu_network {
 public:
  using space = hvcore::host_space;
  using view = hvcore::tensor_view<float>;

  explicit cpu_network(const parameter_set<space>& parameters) : parameters_(parameters) {}

  static hvcore::cuda_stream stream() { return nullptr; }
  static void write(const view& to, const std::vector<float>& values) {
    std::ranges::copy(values, to.data());
  }
  static std::vector<float> read(const view& from) {
    return {from.data(), from.data() + from.size()};
  }

  score forward(const dataset& data, std::span<const std::size_t> examples) {
    using image = Eigen::Map<const Eigen::Vector<std::uint8_t, pixels>>;
    const Eigen::Index count = std::ssize(examples);
    activations_[0].resize(pixels, count);
    for (Eigen::Index i = 0; i < count; ++i) {
      activations_[0].col(i) = image(&data.images[examples[i] * pixels]).cast<float>() / 255;
    }
    for (std::size_t layer = 0; layer < depth; ++layer) {
      Eigen::MatrixXf& output = activations_[layer + 1];
      output.noalias() = matrix(parameters_.weight(layer).value) * activations_[layer];
      output.colwise() += matrix(parameters_.bias(layer).value).col(0);
      if (layer + 1 < depth) {
        output = output.cwiseMax(0);
      }
    }

    score total;
    error_ = activations_[depth];
    for (Eigen::Index i = 0; i < count; ++i) {
      const Eigen::Index label = data.labels[examples[i]];
      Eigen::Index guess = 0;
      auto odds = error_.col(i).array();
      odds = (odds - odds.maxCoeff(&guess)).exp();
      odds /= odds.sum();
      total.loss -= std::log(odds[label]);
      total.correct += guess == label ? 1 : 0;
      odds[label] -= 1;
    }
    return total;
  }

  template <class Ready>
  void backward(Ready ready) {
    for (std::size_t layer = depth; layer-- > 0;) {
      const parameter<space>& weight = parameters_.weight(layer);
      const parameter<space>& bias = parameters_.bias(layer);
      const Eigen::MatrixXf& input = activations_[layer];
      matrix(bias.gradient) = error_.rowwise().sum();
      ready(bias);
      matrix(weight.gradient).noalias() = error_ * input.transpose();
      ready(weight);
      if (layer > 0) {
        const Eigen::MatrixXf upstream = matrix(weight.value).transpose() * error_;
        error_ = (input.array() > 0).select(upstream, 0);
      }
    }
  }

  void update(float learning_rate) {
    for (const parameter<space>& each : parameters_.all()) {
      matrix(each.velocity) = momentum * matrix(each.velocity) + matrix(each.gradient);
      matrix(each.value) -= learning_rate * matrix(each.velocity);
    }
  }

 private:
  static Eigen::Map<Eigen::MatrixXf> matrix(const view& of) {
    return {of.data(), static_cast<Eigen::Index>(of.extent(1)),
            static_cast<Eigen::Index>(of.extent(0))};
  }

  const parameter_set<space>& parameters_;
  std::array<Eigen::MatrixXf, depth + 1> activations_;
  Eigen::MatrixXf error_;
};

}  // namespace fashion
