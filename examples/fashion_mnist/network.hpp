// A multilayer perceptron with ReLU and a softmax loss. Each column of a matrix is one example.
#pragma once

#include <Eigen/Core>

#include <array>
#include <cmath>
#include <cstddef>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <hvcore/fusion_buffer.hpp>

#include "dataset.hpp"

namespace fashion {

inline constexpr std::array<std::size_t, 4> layer_widths{pixels, 256, 128, classes};

struct parameter {
  parameter(std::string its_name, std::size_t rows, std::size_t columns,
            hvcore::fusion_buffer<>& gradients)
      : name(std::move(its_name)),
        value(Eigen::MatrixXf::Zero(rows, columns)),
        velocity(value),
        gradient(gradients.allocate<float>({columns, rows})) {}

  [[nodiscard]] Eigen::Map<Eigen::MatrixXf> gradient_matrix() const {
    return {gradient.data(), value.rows(), value.cols()};
  }

  std::string name;
  Eigen::MatrixXf value;
  Eigen::MatrixXf velocity;
  hvcore::tensor_view<float> gradient;
};

/// Totals over some examples.
struct score {
  double loss = 0;
  double correct = 0;
};

class network {
 public:
  /// The size of the fusion buffer that the constructor needs.
  static std::size_t gradient_bytes() {
    std::size_t bytes = 0;
    for (std::size_t layer = 0; layer < depth; ++layer) {
      const std::size_t outputs = layer_widths[layer + 1];
      bytes += hvcore::fusion_buffer<>::bytes_for<float>({layer_widths[layer], outputs});
      bytes += hvcore::fusion_buffer<>::bytes_for<float>(outputs);
    }
    return bytes;
  }

  network(hvcore::fusion_buffer<>& gradients, unsigned seed) {
    std::mt19937 random(seed);
    for (std::size_t layer = 0; layer < depth; ++layer) {
      const std::string name = "layer" + std::to_string(layer);
      const std::size_t inputs = layer_widths[layer];
      parameters_.emplace_back(name + ".weight", layer_widths[layer + 1], inputs, gradients);
      parameters_.emplace_back(name + ".bias", layer_widths[layer + 1], 1, gradients);
      std::normal_distribution<float> initial(0, std::sqrt(2 / static_cast<float>(inputs)));
      for (float& value : weight(layer).value.reshaped()) {
        value = initial(random);
      }
    }
  }

  std::span<parameter> parameters() { return parameters_; }

  score forward(const dataset& data, std::span<const std::size_t> examples) {
    using image = Eigen::Map<const Eigen::Vector<std::uint8_t, pixels>>;
    const Eigen::Index count = std::ssize(examples);
    activations_[0].resize(pixels, count);
    for (Eigen::Index i = 0; i < count; ++i) {
      activations_[0].col(i) = image(&data.images[examples[i] * pixels]).cast<float>() / 255;
    }
    for (std::size_t layer = 0; layer < depth; ++layer) {
      Eigen::MatrixXf& output = activations_[layer + 1];
      output.noalias() = weight(layer).value * activations_[layer];
      output.colwise() += bias(layer).value.col(0);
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

  /// The gradients of the last forward()'s total loss. Calls `ready(parameter&)` as each is done.
  template <class Ready>
  void backward(Ready ready) {
    for (std::size_t layer = depth; layer-- > 0;) {
      const Eigen::MatrixXf& input = activations_[layer];
      bias(layer).gradient_matrix() = error_.rowwise().sum();
      ready(bias(layer));
      weight(layer).gradient_matrix().noalias() = error_ * input.transpose();
      ready(weight(layer));
      if (layer > 0) {
        const Eigen::MatrixXf upstream = weight(layer).value.transpose() * error_;
        error_ = (input.array() > 0).select(upstream, 0);
      }
    }
  }

  /// One step of gradient descent with momentum.
  void update(float learning_rate) {
    for (parameter& each : parameters_) {
      each.velocity = 0.9F * each.velocity + each.gradient_matrix();
      each.value -= learning_rate * each.velocity;
    }
  }

 private:
  static constexpr std::size_t depth = layer_widths.size() - 1;

  parameter& weight(std::size_t layer) { return parameters_[2 * layer]; }
  parameter& bias(std::size_t layer) { return parameters_[2 * layer + 1]; }

  std::vector<parameter> parameters_;
  std::array<Eigen::MatrixXf, depth + 1> activations_;
  Eigen::MatrixXf error_;
};

}  // namespace fashion
