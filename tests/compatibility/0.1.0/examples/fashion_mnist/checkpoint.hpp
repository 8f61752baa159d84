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
  double fingerprint = 0;  ///< Of the examples that this epoch has had so far.
};

/// What outlives a communicator. It starts as an untrained model, of which rank 0's counts.
struct checkpoint {
  explicit checkpoint(const std::filesystem::path& directory) : state({.directory = directory}) {
    std::mt19937 random(0);  // NOLINT(cert-msc*): runs are to be comparable.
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
  std::vector<std::vector<float>> values;  ///< In the order of a parameter_set.
  std::vector<std::vector<float>> velocities;
  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();
};

}  // namespace fashion
