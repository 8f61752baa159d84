// A multilayer perceptron with ReLU and a softmax loss, whatever computes it. Matrices are stored
// by columns, and each column of an activation is one example.
#pragma once

#include <array>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <hvcore/fusion_buffer.hpp>

#include "dataset.hpp"

namespace fashion {

inline constexpr std::array<std::size_t, 4> layer_widths{pixels, 256, 128, classes};
inline constexpr std::size_t depth = layer_widths.size() - 1;
inline constexpr float momentum = 0.9F;

/// Of each layer's weight and bias in turn: columns, then rows.
inline hvcore::shape extents_of(std::size_t index) {
  return {index % 2 == 0 ? layer_widths[index / 2] : 1, layer_widths[index / 2 + 1]};
}

template <class Space>
struct parameter {
  std::string name;
  hvcore::tensor_view<float, Space> value;
  hvcore::tensor_view<float, Space> velocity;
  hvcore::tensor_view<float, Space> gradient;
};

/// Every layer's weight and bias, as zeros in a fusion buffer.
template <class Space>
class parameter_set {
 public:
  template <class Communicator>
  explicit parameter_set(Communicator& comm) {
    std::size_t bytes = 0;
    for (std::size_t index = 0; index < 2 * depth; ++index) {
      bytes += 3 * hvcore::fusion_buffer<>::bytes_for<float>(extents_of(index));
    }
    buffer_ = comm.make_fusion_buffer(bytes);
    for (std::size_t index = 0; index < 2 * depth; ++index) {
      const auto next = [&] { return buffer_.template allocate<float>(extents_of(index)); };
      const std::string layer = "layer" + std::to_string(index / 2);
      all_.push_back({layer + (index % 2 == 0 ? ".weight" : ".bias"), next(), next(), next()});
    }
  }

  [[nodiscard]] const std::vector<parameter<Space>>& all() const { return all_; }
  [[nodiscard]] const parameter<Space>& weight(std::size_t layer) const { return all_[2 * layer]; }
  [[nodiscard]] const parameter<Space>& bias(std::size_t layer) const {
    return all_[2 * layer + 1];
  }

 private:
  hvcore::fusion_buffer<Space> buffer_;
  std::vector<parameter<Space>> all_;
};

inline std::vector<float> initial_weights(std::size_t layer, std::mt19937& random) {
  std::normal_distribution<float> draw(0, std::sqrt(2 / static_cast<float>(layer_widths[layer])));
  std::vector<float> weights(layer_widths[layer] * layer_widths[layer + 1]);
  for (float& weight : weights) {
    weight = draw(random);
  }
  return weights;
}

/// Totals over some examples.
struct score {
  double loss = 0;
  double correct = 0;
};

/// What the trainer needs of the code that computes the model.
template <class Network>
concept network =
    requires(Network net, const dataset& data, std::span<const std::size_t> examples,
             const parameter<typename Network::space>& each, std::vector<float> values,
             void (*ready)(const parameter<typename Network::space>&)) {
      // Where its work is queued, if on a GPU.
      { net.stream() } -> std::same_as<hvcore::cuda_stream>;
      net.write(each.value, values);
      { net.read(each.value) } -> std::same_as<std::vector<float>>;
      { net.forward(data, examples) } -> std::same_as<score>;
      // The gradients of the last forward()'s total loss. Calls `ready` as each is done, or queued.
      net.backward(ready);
      // One step of gradient descent with momentum, at a learning rate.
      net.update(0.1F);
    };

}  // namespace fashion
