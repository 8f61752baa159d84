// The frozen LibTorch example, and the fragment in the release's README, which is only compiled.

#include "0.1.0/examples/torch_convnet/main.cpp"

void readme_fragment(torch::nn::Sequential model, const torch::Tensor& images,
                     const torch::Tensor& labels) {
  const auto loss_on = [&](const torch::Tensor& inputs, const torch::Tensor& targets) {
    return torch::nn::functional::cross_entropy(model->forward(inputs), targets);
  };
#include <readme_fragment.inc>
}
