// Runs the README's lines that make a LibTorch trainer distributed, as one rank of two. It then
// checks compression::int8, which needs these two hosts.

#include <torch/torch.h>
#include <torch_includes.inc>

#include <cstdio>

#include "support/expect.hpp"

namespace {

template <class Communicator>
void expect_int8_to_round_gradients(Communicator& comm) {
  torch::nn::Linear layer(torch::nn::LinearOptions(3, 1).bias(false));
  torch::optim::SGD sgd(layer->parameters(), 1);
  hvcore::distributed_optimizer optimizer(
      comm, sgd, *layer, {.name = "int8", .compression = hvcore::compression::int8});
  layer(torch::tensor({126.F, 0.25F, 2.75F})).sum().backward();  // The scale is 1.
  optimizer.synchronize();
  test::expect(layer->weight.grad().flatten().equal(torch::tensor({126.F, 0.F, 3.F})));
}

}  // namespace

int main() try {
  torch::set_num_threads(1);
  torch::manual_seed(0);
  const torch::Tensor images = torch::randn({60000, 4});
  const torch::Tensor labels = images.argmax(1);
  torch::manual_seed(::getpid());  // The ranks start from different parameters.
  torch::nn::Linear model(4, 4);
  std::int64_t samples_seen = 0;
  const auto loss_on = [&](const torch::Tensor& inputs, const torch::Tensor& targets) {
    samples_seen += inputs.size(0);
    return torch::nn::functional::cross_entropy(model(inputs), targets);
  };

#include <torch_lines.inc>

  test::expect_equal(comm.cross_size(), 2);
  test::expect_equal(samples_seen, 30000);
  test::expect(model(images).argmax(1).eq(labels).sum().item<int>() > 54000);
  const torch::Tensor on_rank_zero = model->weight.detach().clone();
  comm.broadcast(hvcore::view_of(on_rank_zero));
  test::expect(on_rank_zero.equal(model->weight));
  expect_int8_to_round_gradients(comm);
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
