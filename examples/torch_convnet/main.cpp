// Trains a convolutional network on Fashion-MNIST, on as many ranks as the launcher starts.
// usage: mpirun -n 2 convnet DIRECTORY [EPOCHS]
// The directory must hold the data set's four files, unpacked, since LibTorch cannot read gzip.

#include <cstdio>
#include <stdexcept>
#include <string>

#include <hvcore/interop/torch.hpp>

#include "network.hpp"

namespace {

using communicator = hvcore::communicator<hvcore::any_backend>;
using dataset = torch::data::datasets::MNIST;

void test(const communicator& comm, torch::nn::Sequential& model, const dataset& data,
          hvcore::metric_averages& metrics) {
  const torch::NoGradGuard no_training;
  hvcore::sampler sampler(
      {.samples = data.size().value_or(0), .batch_size = 500, .shuffle = false});
  while (const auto batch = sampler.next(comm)) {
    const torch::Tensor rows = torch::tensor(batch->indices);
    const torch::Tensor guesses = model->forward(data.images().index({rows})).argmax(1);
    const torch::Tensor right = guesses.eq(data.targets().index({rows})).to(torch::kFloat32);
    metrics.add("accuracy", right.mean().item<double>(), static_cast<double>(rows.numel()));
  }
}

void train(const dataset& training, const dataset& testing, int epochs) {
  communicator comm;
  torch::manual_seed(0);
  torch::nn::Sequential model = convnet::make_network();
  torch::optim::SGD sgd(model->parameters(), torch::optim::SGDOptions(0).momentum(0.9));
  hvcore::distributed_optimizer optimizer(comm, sgd, *model, {.max_norm = 2});
  hvcore::sampler sampler({.samples = training.size().value_or(0), .batch_size = 120});
  const hvcore::warm_up rate{.from = 0.01, .to = 0.05, .steps = 100};
  hvcore::metric_averages metrics;

  std::size_t step = 0;
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    while (const auto batch = sampler.next(comm)) {
      const torch::Tensor rows = torch::tensor(batch->indices);
      const torch::Tensor loss = torch::nn::functional::cross_entropy(
          model->forward(training.images().index({rows})), training.targets().index({rows}));
      optimizer.zero_grad();
      (loss * batch->weight).backward();
      sgd.param_groups().front().options().set_lr(rate(step++));
      optimizer.step();
      metrics.add("loss", loss.item<double>(), static_cast<double>(rows.numel()));
    }
    test(comm, model, testing, metrics);
    const auto means = metrics.reduce(comm);
    if (comm.rank() == 0) {
      std::printf("Epoch %d on %d rank(s): loss %.4f, test accuracy %.2f%%\n", epoch, comm.size(),
                  means.at("loss"), 100 * means.at("accuracy"));
      std::fflush(stdout);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 3) {
    throw std::invalid_argument("usage: convnet DIRECTORY [EPOCHS]");
  }
  torch::set_num_threads(1);  // Each rank gets one core.
  train(dataset(argv[1]), dataset(argv[1], dataset::Mode::kTest),
        argc > 2 ? std::stoi(argv[2]) : 3);
} catch (const c10::Error& problem) {
  std::fprintf(stderr, "convnet: %s\n", problem.what_without_backtrace());
  return 1;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "convnet: %s\n", problem.what());
  return 1;
}
