// The names and shapes of some models' parameters, in forward order.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include <hvcore/shape.hpp>

namespace benchmark {

struct parameter {
  std::string name;
  hvcore::shape extents;
};

using model = std::vector<parameter>;

inline void add_layer(model& to, const std::string& name, const hvcore::shape& weight,
                      std::size_t biases) {
  to.push_back({name + ".weight", weight});
  if (biases != 0) {
    to.push_back({name + ".bias", biases});
  }
}

/// ResNet-50 has 161 tensors with 25,557,032 elements.
inline model resnet50() {
  model layers;
  const auto add_normalised = [&](const std::string& conv, const std::string& norm,
                                  std::size_t inputs, std::size_t outputs, std::size_t kernel) {
    add_layer(layers, conv, {outputs, inputs, kernel, kernel}, 0);
    add_layer(layers, norm, outputs, outputs);
  };
  add_normalised("conv1", "bn1", 3, 64, 7);
  constexpr std::array<int, 4> blocks{3, 4, 6, 3};
  std::size_t inputs = 64;
  for (std::size_t stage = 0; stage < blocks.size(); ++stage) {
    const std::size_t width = std::size_t{64} << stage;
    for (int block = 0; block < blocks[stage]; ++block) {
      const std::string at = "layer" + std::to_string(stage + 1) + "." + std::to_string(block);
      add_normalised(at + ".conv1", at + ".bn1", inputs, width, 1);
      add_normalised(at + ".conv2", at + ".bn2", width, width, 3);
      add_normalised(at + ".conv3", at + ".bn3", width, 4 * width, 1);
      if (block == 0) {
        add_normalised(at + ".downsample.0", at + ".downsample.1", inputs, 4 * width, 1);
      }
      inputs = 4 * width;
    }
  }
  add_layer(layers, "fc", {1000, inputs}, 1000);
  return layers;
}

/// GPT-2 small has 148 tensors with 124,439,808 elements.
inline model gpt2_small() {
  constexpr std::size_t width = 768;
  model layers;
  add_layer(layers, "wte", {50257, width}, 0);
  add_layer(layers, "wpe", {1024, width}, 0);
  for (int block = 0; block < 12; ++block) {
    const std::string at = "h." + std::to_string(block);
    add_layer(layers, at + ".ln_1", width, width);
    add_layer(layers, at + ".attn.c_attn", {width, 3 * width}, 3 * width);
    add_layer(layers, at + ".attn.c_proj", {width, width}, width);
    add_layer(layers, at + ".ln_2", width, width);
    add_layer(layers, at + ".mlp.c_fc", {width, 4 * width}, 4 * width);
    add_layer(layers, at + ".mlp.c_proj", {4 * width, width}, width);
  }
  add_layer(layers, "ln_f", width, width);
  return layers;
}

/// This model has 1,000 tensors of 1 KiB, so latency decides its time.
inline model many_small() {
  model layers;
  for (int block = 0; block < 1000; ++block) {
    layers.push_back({"block." + std::to_string(block) + ".scale", 256});
  }
  return layers;
}

}  // namespace benchmark
