#include <cmath>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include <hvcore/backends/any.hpp>

namespace {

constexpr std::size_t samples = 1000;
constexpr double learning_rate = 0.5;

struct model {
  std::vector<double> weight;
  double bias = 0;
};

// Returns the gradient of half the squared error, summed over `rows` of a made-up data set. The
// data fits the weights 1, 2, 3 and so on, with a bias of 0.5.
model gradient_of(const model& current, hvcore::row_range rows) {
  const std::size_t features = current.weight.size();
  model gradient{.weight = std::vector<double>(features)};
  std::vector<double> x(features);
  for (std::size_t row = rows.first; row < rows.first + rows.count; ++row) {
    double error = current.bias - 0.5;
    for (std::size_t i = 0; i < features; ++i) {
      x[i] = std::sin(static_cast<double>(row * (i + 1)));
      error += (current.weight[i] - static_cast<double>(i + 1)) * x[i];
    }
    for (std::size_t i = 0; i < features; ++i) {
      gradient.weight[i] += error * x[i];
    }
    gradient.bias += error;
  }
  return gradient;
}

void train(std::size_t features) {
  hvcore::communicator<hvcore::any_backend> comm;
  const hvcore::row_range own_rows = hvcore::shard_rows(samples, comm.rank(), comm.size());
  model current{.weight = std::vector<double>(features)};

  for (int step = 1; step <= 30; ++step) {
    model gradient = gradient_of(current, own_rows);

    // Both sums are under way at once. The postscale turns each into a mean over all samples.
    hvcore::request weight = comm.allreduce_async(hvcore::tensor_view(gradient.weight),
                                                  {.name = "weight", .postscale = 1.0 / samples});
    hvcore::request bias = comm.allreduce_async(hvcore::tensor_view(&gradient.bias, {}),
                                                {.name = "bias", .postscale = 1.0 / samples});
    weight.wait();
    bias.wait();

    for (std::size_t i = 0; i < features; ++i) {
      current.weight[i] -= learning_rate * gradient.weight[i];
    }
    current.bias -= learning_rate * gradient.bias;
    if (comm.rank() == 0 && step % 10 == 0) {
      std::printf("step %d on %d rank(s): first weight %.4f, bias %.4f\n", step, comm.size(),
                  current.weight.at(0), current.bias);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  train(argc > 1 ? std::stoul(argv[1]) : 3);
} catch (const std::exception& problem) {
  std::fprintf(stderr, "fit: %s\n", problem.what());
  return 1;
}
