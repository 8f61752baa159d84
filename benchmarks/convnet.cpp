// Measures training steps of the convolutional example on random images, with one thread in each
// rank. It compares no communication, one MPI_Allreduce for each parameter, and hvcore.
// usage: mpirun -n RANKS convnet_benchmark

#include <malloc.h>

#include <cstdio>
#include <vector>

#include <hvcore/interop/torch/distributed_optimizer.hpp>
#include <hvcore/training.hpp>

#include "race.hpp"
#include "torch_convnet/network.hpp"

namespace {

constexpr int steps_a_call = 3;  // Independent copies do not synchronize between these steps.

class replica {
 public:
  replica(int rank, int images_a_rank) {
    torch::manual_seed(rank + 1);
    images_ = torch::rand({images_a_rank, 1, 28, 28});
    labels_ = torch::randint(10, {images_a_rank});
  }

  /// If `is_shared`, the ranks must end with the same parameters.
  template <class Optimizer>
  benchmark::contender with(
      const char* name, Optimizer& optimizer, bool is_shared,
      const std::function<void()>& after_backward = [] {}) {
    const auto run = [=, this, &optimizer] {
      for (int step = 0; step < steps_a_call; ++step) {
        optimizer.zero_grad();
        torch::nn::functional::cross_entropy(model->forward(images_), labels_).backward();
        after_backward();
        optimizer.step();
      }
    };
    return {name, [] {}, run, [=, this] { return is_shared ? count_differences() : 0; }};
  }

  void average_with_mpi(int ranks) const {
    for (const torch::Tensor& each : model->parameters()) {
      MPI_Allreduce(MPI_IN_PLACE, each.grad().data_ptr(), static_cast<int>(each.numel()), MPI_FLOAT,
                    MPI_SUM, MPI_COMM_WORLD);
      each.grad().div_(ranks);
    }
  }

  torch::nn::Sequential model = (torch::manual_seed(0), convnet::make_network());
  torch::optim::SGD sgd{model->parameters(), torch::optim::SGDOptions(1e-4).momentum(0.9)};

 private:
  [[nodiscard]] std::size_t count_differences() const {
    const torch::Tensor own = torch::nn::utils::parameters_to_vector(model->parameters()).detach();
    const torch::Tensor first = own.clone();
    MPI_Bcast(first.data_ptr(), static_cast<int>(first.numel()), MPI_FLOAT, 0, MPI_COMM_WORLD);
    return own.ne(first).sum().item<std::int64_t>();
  }

  torch::Tensor images_;
  torch::Tensor labels_;
};

bool compare(int images_a_rank, int turns) {
  hvcore::communicator<hvcore::shm_backend> comm;
  replica alone(comm.rank(), images_a_rank);
  replica by_mpi(comm.rank(), images_a_rank);
  replica whole(comm.rank(), images_a_rank);
  replica split(comm.rank(), images_a_rank);
  hvcore::distributed_optimizer plain(comm, whole.sgd, *whole.model);
  hvcore::distributed_optimizer sharded(comm, split.sgd, *split.model, {.sharded = true});
  const std::vector contenders{alone.with("independent copies", alone.sgd, false),
                               by_mpi.with("MPI, a call a tensor", by_mpi.sgd, true,
                                           [&] { by_mpi.average_with_mpi(comm.size()); }),
                               whole.with("hvcore", plain, true),
                               split.with("hvcore, sharded", sharded, true)};
  const std::vector<benchmark::result> results = benchmark::race(contenders, turns, 1);
  if (comm.rank() == 0) {
    std::printf("# %d ranks of %d images; milliseconds a step\n", comm.size(), images_a_rank);
    std::printf("# %-22s %8s %8s %8s %7s %8s %8s\n", "contender", "median", "25%", "75%", "#wrong",
                "of alone", "of MPI");
    for (std::size_t i = 0; i < results.size(); ++i) {
      const benchmark::result& each = results[i];
      constexpr double scale = 1e3 / steps_a_call;
      std::printf("  %-22s %8.2f %8.2f %8.2f %7lu %7.1f%% %7.1f%%\n", contenders[i].name.c_str(),
                  each.median * scale, each.lower_quartile * scale, each.upper_quartile * scale,
                  each.wrong, 100 * benchmark::paired_speed_up(each, results[0]),
                  100 * benchmark::paired_speed_up(each, results[1]));
    }
  }
  return benchmark::all_right(results);
}

}  // namespace

int main() {
  // By default, glibc returns the activations' pages to the kernel in some steps and not in others,
  // depending on the layout of the heap. That noise would outweigh what is measured here.
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);  // NOLINT(concurrency-mt-unsafe)
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);   // NOLINT(concurrency-mt-unsafe)
  torch::set_num_threads(1);
  return benchmark::run_main([] { return compare(60, 200) && compare(4, 300); });
}
