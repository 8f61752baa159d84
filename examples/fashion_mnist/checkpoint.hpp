#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include <hvcore/elastic.hpp>

#include "model.hpp"

namespace fashion {

struct progress {
  std::size_t steps = 0;
  double recent_loss = 0;
  double fingerprint = 0;  ///< The checksum of the examples that this epoch has used so far.
};

/// The training state that survives the loss of a rank. It starts as an untrained model, and the
/// first sync gives every rank the values of rank 0.
struct checkpoint {
  explicit checkpoint(const std::filesystem::path& directory) : state({.directory = directory}) {
    std::mt19937 random(0);  // NOLINT(cert-msc*): a fixed seed makes runs comparable.
    for (std::size_t layer = 0; layer < depth; ++layer) {
      values.push_back(initial_weights(layer, random));
      values.emplace_back(layer_widths[layer + 1]);
    }
    state.track("progress", done);
    for (std::size_t index = 0; index < values.size(); ++index) {
      velocities.emplace_back(values[index].size());
      state.track("value" + std::to_string(index), hvcore::tensor_view(values[index]));
      state.track("velocity" + std::to_string(index), hvcore::tensor_view(velocities[index]));
    }
  }

  hvcore::elastic_state state;
  progress done;
  std::vector<std::vector<float>> values;  ///< These are in the order of a parameter_set.
  std::vector<std::vector<float>> velocities;
  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();
};

}  // namespace fashion
