// Tests clipping by the norm of a model that is split among ranks, against a serial computation.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include <hvcore/training.hpp>

#include "support/ranks.hpp"

namespace split_model_tests {
namespace {

using namespace test;
using hvcore::any_view;
using hvcore::mismatch_error;
using hvcore::tensor_view;
using hvcore::usage_error;
using reducer = hvcore::gradient_reducer<hvcore::shm_backend>;

/// The numbers of ranks, or the position of one rank, along each kind of parallelism.
struct grid {
  int data = 1;
  int tensor = 1;
  int pipeline = 1;
};

/// One rank's communicators.
struct groups {
  groups(communicator& world, grid size)
      : at{world.rank() % size.data, world.rank() / size.data % size.tensor,
           world.rank() / size.data / size.tensor},
        data(world.split(at.tensor + size.tensor * at.pipeline)),
        tensor(world.split(at.data + size.data * at.pipeline)),
        pipeline(world.split(at.data + size.data * at.tensor)) {}

  grid at;
  communicator data;
  communicator tensor;
  communicator pipeline;
};

constexpr int layers = 6;
constexpr std::size_t width = 7;  // No number of ranks here divides it.
constexpr int samples = 4;
constexpr int steps = 3;
constexpr double max_norm = 100;

// The model is a list of tensors of `width` elements. Each layer has a weight, which tensor
// parallelism splits, and a gain, which it replicates. Two more tensors are on the first stage and
// on the last: one is split like a weight, and one is replicated like a gain.
constexpr int tensors = 2 * layers + 2;

bool is_gain(int tensor) {
  return tensor % 2 == 1;
}

bool is_tied(int tensor) {
  return tensor >= 2 * layers;
}

bool is_on_stage(int tensor, int stage, int stages) {
  return is_tied(tensor) ? stage == 0 || stage == stages - 1
                         : tensor / 2 * stages / layers == stage;
}

/// Sums of these are exact in bfloat16. Only the first step's norm is below max_norm.
float slope(int tensor, std::size_t element, int sample, int step) {
  const int pattern = (5 * tensor + 3 * static_cast<int>(element) + sample * (step + 1)) % 4;
  return static_cast<float>(pattern * (1 + 3 * step));
}

struct serial_result {
  std::array<std::array<double, width>, tensors> values{};
  std::array<double, steps> norms{};
};

serial_result train_serially() {
  serial_result result;
  for (int step = 0; step < steps; ++step) {
    std::array<std::array<double, width>, tensors> gradients{};
    double squared = 0;
    for (int tensor = 0; tensor < tensors; ++tensor) {
      for (std::size_t element = 0; element < width; ++element) {
        for (int sample = 0; sample < samples; ++sample) {
          gradients[tensor][element] += slope(tensor, element, sample, step);
        }
        squared += gradients[tensor][element] * gradients[tensor][element];
      }
    }
    result.norms[step] = std::sqrt(squared);
    const double factor = std::min(1.0, max_norm / result.norms[step]);
    for (int tensor = 0; tensor < tensors; ++tensor) {
      for (std::size_t element = 0; element < width; ++element) {
        result.values[tensor][element] -= factor * gradients[tensor][element];
      }
    }
  }
  return result;
}

/// The tensors of the model that one rank holds.
struct model_part {
  struct slice {
    int tensor = 0;
    hvcore::row_range elements{};
  };

  model_part(grid at, grid size) {
    for (int tensor = 0; tensor < tensors; ++tensor) {
      if (!is_on_stage(tensor, at.pipeline, size.pipeline)) {
        continue;
      }
      if (is_gain(tensor)) {
        gains.push_back(slices.size());
      }
      if (is_tied(tensor)) {
        tied.push_back(slices.size());
      }
      const hvcore::row_range elements = is_gain(tensor)
                                             ? hvcore::row_range{0, width}
                                             : hvcore::shard_rows(width, at.tensor, size.tensor);
      slices.push_back({tensor, elements});
      parameters.push_back({"tensor " + std::to_string(tensor),
                            tensor_view(&values[tensor][elements.first], elements.count)});
    }
  }

  void backward(reducer& gradients, int sample, int step) const {
    for (std::size_t index = 0; index < slices.size(); ++index) {
      const auto [tensor, elements] = slices[index];
      for (std::size_t offset = 0; offset < elements.count; ++offset) {
        gradients.gradient(index).view<float>()[offset] +=
            slope(tensor, elements.first + offset, sample, step);
      }
      gradients.mark_ready(index);
    }
  }

  std::array<std::array<float, width>, tensors> values{};
  std::vector<slice> slices;
  std::vector<hvcore::parameter> parameters;
  std::vector<std::size_t> gains;
  std::vector<std::size_t> tied;
};

void subtract(std::size_t /*index*/, const any_view& value, const any_view& gradient) {
  for (std::size_t index = 0; index < value.size(); ++index) {
    value.view<float>()[index] -= gradient.view<float>()[index];
  }
}

void expect_serial_result(groups& own, grid size, hvcore::reducer_options options) {
  const serial_result wanted = train_serially();
  expect(wanted.norms[0] < max_norm && wanted.norms[1] > max_norm);
  model_part part(own.at, size);
  options.name = "stage " + std::to_string(own.at.pipeline);
  options.op = hvcore::reduce_op::sum;
  options.passes_per_step = samples / size.data;
  options.max_norm = max_norm;
  reducer gradients(own.data, part.parameters, options);
  gradients.extend_norm(own.tensor, part.gains);
  gradients.extend_norm(own.pipeline, part.tied);
  for (int step = 0; step < steps; ++step) {
    for (int sample = own.at.data; sample < samples; sample += size.data) {
      part.backward(gradients, sample, step);
    }
    expect(std::abs(gradients.step(subtract).value_or(0) - wanted.norms[step]) < 1e-10);
  }
  for (const auto [tensor, elements] : part.slices) {
    for (std::size_t index = elements.first; index < elements.first + elements.count; ++index) {
      expect(std::abs(part.values[tensor][index] - wanted.values[tensor][index]) < 1e-4);
    }
  }
}

}  // namespace

TEST_CASE("a split model is clipped as one process clips the whole") {
  const grid size = GENERATE(grid{2, 2, 2}, grid{1, 3, 1}, grid{1, 1, 3});
  run_ranks(size.data * size.tensor * size.pipeline, [&](communicator& world) {
    groups own(world, size);
    expect_serial_result(own, size, {});
    expect_serial_result(own, size, {.sharded = true});
    expect_serial_result(own, size,
                         {.compression = hvcore::compression::bfloat16, .sharded = true});
  });
}

TEST_CASE("all parts of a model notice a gradient that is not finite, and a discarded step") {
  const bool sharded = GENERATE(false, true);
  run_ranks(4, [&](communicator& world) {
    groups own(world, {.data = 2, .tensor = 2});
    std::vector<float> gain(2);
    reducer gradients(own.data, {{"gain", tensor_view(gain)}}, {.max_norm = 1, .sharded = sharded});
    gradients.extend_norm(own.tensor, {0});
    const auto norm_with = [&](int odd_rank, float odd) {
      gradients.gradient(0).view<float>()[0] = 3;
      gradients.gradient(0).view<float>()[1] = world.rank() == odd_rank ? odd : 4;
      gradients.mark_ready(0);
      return gradients.finish().value_or(0);
    };
    for (int rank = 0; rank < world.size(); ++rank) {
      expect(std::isnan(norm_with(rank, std::numeric_limits<float>::quiet_NaN())));
      gradients.zero_gradients();
      expect(std::isinf(norm_with(rank, std::numeric_limits<float>::infinity())));
      expect(own.at.data == 1 || gradients.result(0).view<float>()[0] == 3);
      gradients.zero_gradients();
    }
    // First one rank discards a step, then both ranks of one part, and then all ranks.
    for (const int discarders : {1, 2}) {
      expect_error<mismatch_error>(
          [&] { world.rank() < discarders ? gradients.discard() : void(gradients.finish()); },
          {"discarded"});
    }
    gradients.discard();
    expect_equal(norm_with(0, 4), 5);
  });
}

TEST_CASE("groups and replicas that would give a wrong norm are refused") {
  run_ranks(4, [](communicator& world) {
    groups own(world, {.data = 2, .tensor = 2});
    const bool is_odd = own.at.tensor == 1;
    std::vector<float> values(9);
    const std::vector<hvcore::parameter> part{
        {"same", tensor_view(values.data(), 2)},
        {is_odd ? "head" : "input", tensor_view(&values[2], 2)},
        {"ragged", tensor_view(&values[4], is_odd ? 3 : 2)}};
    expect_error<usage_error>([&] { reducer(own.data, part).extend_norm(own.tensor); },
                              {"needs max_norm"});
    expect_error<mismatch_error>(
        [&] { reducer(own.data, part, {.max_norm = is_odd ? 1 : 2}).extend_norm(own.tensor); },
        {"max_norm"});

    reducer gradients(own.data, part, {.max_norm = 1});
    const auto extend = [&](communicator& group, const std::vector<std::size_t>& replicated) {
      return [&gradients, &group, replicated] { gradients.extend_norm(group, replicated); };
    };
    expect_error<usage_error>(extend(world, {}), {"twice"});
    expect_error<usage_error>(extend(own.data, {}), {"twice"});
    expect_error<usage_error>(extend(own.tensor, {3}), {"no parameter 3"});
    expect_error<mismatch_error>(extend(own.tensor, std::vector<std::size_t>(is_odd ? 1 : 0)),
                                 {"'same'", "not listed"});
    expect_error<mismatch_error>(extend(own.tensor, {1}), {"'head'", "no other rank"});
    expect_error<mismatch_error>(extend(own.tensor, {2}), {"'ragged'", "float32"});
    expect_error<mismatch_error>(extend(own.tensor, std::vector<std::size_t>(own.at.data)),
                                 {"data-parallel ranks disagree", "2 copies of 'same'"});
    gradients.extend_norm(own.tensor, {0, 0});
    expect_error<usage_error>(extend(own.tensor, {0}), {"twice"});
    gradients.gradient(0).view<float>()[0] = 3;
    gradients.mark_ready(0);
    expect_equal(gradients.finish().value_or(0), 3);

    // Only the first rank of each tensor-parallel pair has a pipeline here.
    groups model(world, {.tensor = 2, .pipeline = 2});
    communicator partial = world.split(model.at.tensor == 0 ? 0 : world.rank());
    reducer uneven(model.data, part, {.max_norm = 1});
    uneven.extend_norm(model.tensor);
    uneven.extend_norm(partial);
    expect_error<mismatch_error>([&] { uneven.finish(); }, {"grid"});
  });
}

TEST_CASE("an error of extend_norm() on some ranks reaches all, and adds no group") {
  run_ranks(8, [](communicator& world) {
    groups own(world, {2, 2, 2});
    std::vector<float> weight(1);
    const std::vector<hvcore::parameter> part{{"weight", tensor_view(weight)}};
    const auto expect_refusal = [&](bool is_wrong, const auto& extend, const char* reason) {
      if (is_wrong) {
        expect_error<usage_error>(extend, {reason});
      } else {
        expect_error<mismatch_error>(extend, {"extend_norm() failed on rank", reason});
      }
    };
    const bool has_no_limit = own.at.tensor == 1;
    reducer unclipped(own.data, part,
                      {.max_norm = has_no_limit ? std::nullopt : std::optional(9.0)});
    expect_refusal(has_no_limit, [&] { unclipped.extend_norm(own.tensor); }, "needs max_norm");

    reducer gradients(own.data, part, {.max_norm = 9});
    gradients.extend_norm(own.tensor);
    const bool is_last = world.rank() == 7;
    expect_refusal(
        is_last,
        [&] { gradients.extend_norm(own.pipeline, std::vector<std::size_t>(is_last ? 1 : 0, 5)); },
        "no parameter 5");
    // Only one pipeline sees this disagreement.
    expect_error<mismatch_error>(
        [&] { gradients.extend_norm(own.pipeline, std::vector<std::size_t>(is_last ? 1 : 0)); },
        {"'weight'", "not listed"});
    const bool is_left_out = own.at.data == 1;
    communicator partial = own.pipeline.split(is_left_out ? -1 : 0);
    expect_refusal(is_left_out, [&] { gradients.extend_norm(partial); }, "is empty");

    gradients.extend_norm(own.pipeline);
    gradients.gradient(0).view<float>()[0] = 3;
    gradients.mark_ready(0);
    expect_equal(gradients.finish().value_or(0), 6);
  });
}

}  // namespace split_model_tests
