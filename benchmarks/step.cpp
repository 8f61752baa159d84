// The gradients of one training step, beside one MPI_Allreduce for each tensor.
// usage: mpirun -n RANKS step

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include <hvcore/hvcore.hpp>

#include "models.hpp"
#include "race.hpp"

namespace {

using communicator = hvcore::communicator<hvcore::shm_backend>;
using gradients = std::vector<hvcore::tensor_view<float>>;

struct workload {
  const char* name;
  benchmark::model parameters;
  bool shuffled;  ///< Whether each rank submits in an order of its own. MPI could not.
  int calls;
  int turns;
};

class replay {
 public:
  replay(communicator& comm, const workload& work)
      : work_(work), rank_(comm.rank()), ranks_(comm.size()), order_(work.parameters.size()) {
    std::size_t bytes = 0;
    for (const benchmark::parameter& each : work.parameters) {
      bytes += hvcore::fusion_buffer<>::bytes_for<float>(each.extents);
      separate_.push_back(storage_.emplace_back(each.extents).view());
    }
    buffer_ = comm.make_fusion_buffer(bytes);
    for (const benchmark::parameter& each : work.parameters) {
      fused_.push_back(buffer_.allocate<float>(each.extents));
    }
    std::iota(order_.rbegin(), order_.rend(), 0);  // As backpropagation produces them.
    if (work.shuffled) {
      std::shuffle(order_.begin(), order_.end(), std::mt19937(static_cast<unsigned>(rank_)));
    }
  }

  benchmark::contender with_mpi() {
    return on(separate_, "MPI, a call a tensor", [this] {
      for (std::size_t i = separate_.size(); i-- > 0;) {
        MPI_Allreduce(MPI_IN_PLACE, separate_[i].data(), static_cast<int>(separate_[i].size()),
                      MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      }
    });
  }

  benchmark::contender with(communicator& comm, const char* name, bool in_fusion_buffer) {
    const gradients& tensors = in_fusion_buffer ? fused_ : separate_;
    return on(tensors, name, [this, &comm, &tensors] {
      for (const std::size_t i : order_) {
        requests_.push_back(comm.allreduce_async(tensors[i], {.name = work_.parameters[i].name}));
      }
      for (hvcore::request& request : requests_) {
        request.wait();
      }
      requests_.clear();
    });
  }

 private:
  benchmark::contender on(const gradients& tensors, const char* name, std::function<void()> run) {
    const auto prepare = [this, &tensors] {
      for (std::size_t t = 0; t < tensors.size(); ++t) {
        benchmark::fill({tensors[t].data(), tensors[t].size()},
                        [&](std::size_t i) { return benchmark::input_value(t + i, rank_); });
      }
    };
    const auto count_wrong = [this, &tensors] {
      std::size_t wrong = 0;
      for (std::size_t t = 0; t < tensors.size(); ++t) {
        wrong += benchmark::count_wrong({tensors[t].data(), tensors[t].size()}, [&](std::size_t i) {
          return benchmark::summed_value(t + i, ranks_);
        });
      }
      return wrong;
    };
    return {name, prepare, std::move(run), count_wrong};
  }

  const workload& work_;
  int rank_;
  int ranks_;
  std::vector<std::size_t> order_;
  std::vector<hvcore::tensor<float>> storage_;
  hvcore::fusion_buffer<> buffer_;
  gradients separate_;
  gradients fused_;
  std::vector<hvcore::request> requests_;
};

bool compare(communicator& comm, communicator& traced, const workload& work) {
  replay step(comm, work);
  const std::vector<benchmark::contender> contenders{
      step.with_mpi(), step.with(comm, "hvcore", false),
      step.with(traced, "hvcore, timeline on", false),
      step.with(comm, "hvcore fusion_buffer", true)};
  const std::vector<benchmark::result> results =
      benchmark::race(contenders, work.turns, work.calls);
  for (std::size_t i = 0; i < results.size() && comm.rank() == 0; ++i) {
    const benchmark::result& each = results[i];
    std::printf("  %-14s %-22s %10.3f %10.3f %10.3f %7lu %9.2f\n", work.name,
                contenders[i].name.c_str(), each.median * 1e3, each.lower_quartile * 1e3,
                each.upper_quartile * 1e3, each.wrong, results.front().median / each.median);
  }
  return std::ranges::all_of(results, [](const benchmark::result& r) { return r.wrong == 0; });
}

}  // namespace

int main() {
  return benchmark::run_main([] {
    communicator comm;
    const std::string trace = comm.broadcast_bytes(std::filesystem::temp_directory_path() /
                                                   ("hvcore-step-" + std::to_string(::getpid())));
    communicator traced({.timeline = trace});
    std::filesystem::remove(trace);  // Every rank has it open, and goes on writing.

    if (comm.rank() == 0) {
      std::printf("# %d ranks, shared memory; milliseconds of the slower rank\n", comm.size());
      std::printf("# %-14s %-22s %10s %10s %10s %7s %9s\n", "model", "contender", "median", "25%",
                  "75%", "#wrong", "speed-up");
    }
    bool all_right = compare(comm, traced, {"ResNet-50", benchmark::resnet50(), false, 2, 60});
    all_right &= compare(comm, traced, {"GPT-2 small", benchmark::gpt2_small(), false, 1, 9});
    all_right &= compare(comm, traced, {"1,000 x 1 KiB", benchmark::many_small(), true, 30, 9});
    return all_right;
  });
}
