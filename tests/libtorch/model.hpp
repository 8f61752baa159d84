// A model with the kinds of parameter that make data-parallel training difficult, and a training
// loop that runs it on one rank or on many.
#pragma once

#include <torch/torch.h>

#include <functional>
#include <memory>

#include <hvcore/interop/torch.hpp>

#include "support/ranks.hpp"

namespace test {

namespace nn = torch::nn;

/// If the model is given a communicator, its batch normalization is synchronised.
struct awkward_model : nn::Module {
  explicit awkward_model(communicator* comm) {
    norm = comm != nullptr ? nn::AnyModule(hvcore::sync_batch_norm(*comm, nn::BatchNormOptions(4)))
                           : nn::AnyModule(nn::BatchNorm2d(4));
    register_module("norm", norm.ptr());
    to(torch::kFloat64);
    convolution->weight.set_data(convolution->weight.contiguous(torch::MemoryFormat::ChannelsLast));
    for (torch::Tensor& each : frozen->parameters()) {
      each.requires_grad_(false);
    }
  }

  /// Only the rows that `takes_branch` selects go through the branch, so a rank may leave it
  /// unused.
  torch::Tensor forward(const torch::Tensor& images, const torch::Tensor& takes_branch) {
    torch::Tensor x = norm.forward(convolution(images)).relu_().flatten(1);
    x = twice(twice(frozen(x).tanh()).tanh());
    if (takes_branch.any().item<bool>()) {
      x = x + branch(x) * takes_branch.unsqueeze(1);
    }
    return x * gain;
  }

  nn::Conv2d convolution =
      register_module("convolution", nn::Conv2d(nn::Conv2dOptions(2, 4, 3).bias(false)));
  nn::AnyModule norm;
  nn::Linear frozen = register_module("frozen", nn::Linear(16, 5));
  nn::Linear twice = register_module("twice", nn::Linear(5, 5));
  nn::Linear branch = register_module("branch", nn::Linear(5, 5));
  nn::Linear never = register_module("never", nn::Linear(5, 5));
  // This parameter has one element, so some ranks get an empty shard of it.
  torch::Tensor gain = register_parameter("gain", torch::ones({}));
};

using optimizer_maker =
    std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<torch::Tensor>&)>;

struct course {
  std::size_t passes = 1;
  int first_step = 0;
  int end_step = 6;
};

/// Trains the model. `before_step` is called between the backward passes and each step.
template <class Optimizer>
void train(
    awkward_model& model, Optimizer& optimizer, int rank, int size, const course& plan,
    const std::function<void()>& before_step = [] {}) {
  constexpr std::int64_t samples = 16;
  torch::manual_seed(1);
  const torch::Tensor images = torch::randn({samples, 2, 4, 4}, torch::kFloat64) + 3;
  const torch::Tensor labels = torch::randint(5, {samples});
  // The batches have 7, 7 and 2 samples, so the ranks' shares are uneven and one may be empty.
  hvcore::sampler sampler({.samples = samples, .batch_size = 7});
  for (int step = 0; step < plan.end_step; ++step) {
    optimizer.zero_grad();
    for (std::size_t pass = 0; pass < plan.passes;) {
      const std::optional<hvcore::batch_share> batch = sampler.next(rank, size);
      pass += batch ? 1 : 0;
      if (batch && step >= plan.first_step) {
        const torch::Tensor rows = torch::tensor(batch->indices, torch::kInt64);
        const torch::Tensor scores = model.forward(images.index({rows}), rows < 2);
        (nn::functional::cross_entropy(scores, labels.index({rows})) * batch->weight).backward();
      }
    }
    if (step >= plan.first_step) {
      before_step();
      optimizer.step();
    }
  }
}

inline void expect_close(const torch::Tensor& found, const torch::Tensor& wanted, double tolerance,
                         const std::string& name) {
  if (!torch::allclose(found, wanted, tolerance, tolerance)) {
    fail(c10::str(name, " is off by ", (found - wanted).abs().max().item<double>()));
  }
}

inline void expect_alike(const nn::Module& found, const nn::Module& wanted, double tolerance) {
  for (const auto& each : wanted.named_parameters()) {
    expect_close(found.named_parameters()[each.key()], each.value(), tolerance, each.key());
  }
  for (const auto& each : wanted.named_buffers()) {
    expect_close(found.named_buffers()[each.key()], each.value(), tolerance, each.key());
  }
}

inline void run_torch_ranks(int size, const rank_body& body) {
  run_ranks(size, [&](communicator& comm) {
    torch::set_num_threads(1);
    body(comm);
  });
}

inline optimizer_maker optimizer_called(const std::string& name) {
  namespace optim = torch::optim;
  return [name](const std::vector<torch::Tensor>& all) -> std::unique_ptr<optim::Optimizer> {
    if (name == "SGD") {
      return std::make_unique<optim::SGD>(all,
                                          optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
    }
    if (name == "Adagrad") {  // Adagrad has state before its first step.
      return std::make_unique<optim::Adagrad>(
          all, optim::AdagradOptions(0.1).initial_accumulator_value(0.1));
    }
    return std::make_unique<optim::Adam>(all, optim::AdamOptions(0.01).weight_decay(0.01));
  };
}

/// The seed decides the initial values, so a test can make them equal or different between ranks.
struct trainee {
  trainee(int seed, communicator* comm, const std::string& optimizer_name)
      : model((torch::manual_seed(seed), comm)),
        optimizer(optimizer_called(optimizer_name)(model.parameters())) {}

  awkward_model model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

}  // namespace test
