// Holds the gradients of one training step, and makes the contenders that sum them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include <hvcore/hvcore.hpp>

#include "models.hpp"
#include "race.hpp"

namespace benchmark {

using gradients = std::vector<hvcore::tensor_view<float>>;

struct workload {
  const char* name;
  model parameters;
  bool shuffled;  ///< If set, each rank submits in its own order, except with MPI.
  int calls;
  int turns;
};

class replay {
 public:
  template <class Communicator>
  replay(Communicator& comm, const workload& work)
      : work_(work), rank_(comm.rank()), ranks_(comm.size()), order_(work.parameters.size()) {
    std::size_t bytes = 0;
    for (const parameter& each : work.parameters) {
      bytes += hvcore::fusion_buffer<>::bytes_for<float>(each.extents);
      separate_.push_back(storage_.emplace_back(each.extents).view());
    }
    buffer_ = comm.make_fusion_buffer(bytes);
    for (const parameter& each : work.parameters) {
      fused_.push_back(buffer_.allocate<float>(each.extents));
    }
    std::iota(order_.rbegin(), order_.rend(), 0);  // Backpropagation goes in this order.
    if (work.shuffled) {
      std::shuffle(order_.begin(), order_.end(), std::mt19937(static_cast<unsigned>(rank_)));
    }
  }

  contender with_mpi() {
    return on(separate_, "MPI, a call a tensor", [this] {
      for (std::size_t i = separate_.size(); i-- > 0;) {
        MPI_Allreduce(MPI_IN_PLACE, separate_[i].data(), static_cast<int>(separate_[i].size()),
                      MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      }
    });
  }

  /// This is the best that flat MPI can do. The tensors are adjacent, so one call sums them all,
  /// with the padding between them.
  contender with_one_mpi_call() {
    return on(fused_, "MPI, one call", [this] {
      float* const first = fused_.front().data();
      const auto count = static_cast<int>(fused_.back().data() + fused_.back().size() - first);
      MPI_Allreduce(MPI_IN_PLACE, first, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    });
  }

  [[nodiscard]] std::size_t size_bytes() const {
    std::size_t total = 0;
    for (const hvcore::tensor_view<float>& each : separate_) {
      total += each.size_bytes();
    }
    return total;
  }

  template <class Communicator>
  contender with(Communicator& comm, const char* name, bool in_fusion_buffer) {
    const gradients& tensors = in_fusion_buffer ? fused_ : separate_;
    return on(tensors, name,
              [this, &comm, &tensors] { sum(comm, tensors, hvcore::compression::none); });
  }

  /// A result counts as right within `tolerance` times the largest sum of its block of 128.
  template <class Communicator>
  contender compressed(Communicator& comm, const std::string& name, hvcore::compression method,
                       float tolerance) {
    contender made = on(separate_, name, [this, &comm, method] { sum(comm, separate_, method); });
    made.count_wrong = [this, tolerance] { return count_beyond(tolerance); };
    return made;
  }

 private:
  template <class Communicator>
  void sum(Communicator& comm, const gradients& tensors, hvcore::compression method) {
    for (const std::size_t i : order_) {
      requests_.push_back(comm.allreduce_async(
          tensors[i], {.name = work_.parameters[i].name, .compression = method}));
    }
    for (hvcore::request& request : requests_) {
      request.wait();
    }
    requests_.clear();
  }

  [[nodiscard]] std::size_t count_beyond(float tolerance) const {
    constexpr std::size_t block = 128;
    std::size_t wrong = 0;
    for (std::size_t t = 0; t < separate_.size(); ++t) {
      for (std::size_t first = 0; first < separate_[t].size(); first += block) {
        float largest = 0;
        for (std::size_t i = first; i < first + block; ++i) {
          largest = std::max(largest, summed_value(t + i, ranks_));
        }
        for (std::size_t i = first; i < std::min(first + block, separate_[t].size()); ++i) {
          const float error = std::abs(separate_[t].data()[i] - summed_value(t + i, ranks_));
          wrong += error <= tolerance * largest ? 0 : 1;
        }
      }
    }
    return wrong;
  }

  contender on(const gradients& tensors, const std::string& name, std::function<void()> run) {
    const auto prepare = [this, &tensors] {
      for (std::size_t t = 0; t < tensors.size(); ++t) {
        fill({tensors[t].data(), tensors[t].size()},
             [&](std::size_t i) { return input_value(t + i, rank_); });
      }
    };
    const auto count_wrong = [this, &tensors] {
      std::size_t wrong = 0;
      for (std::size_t t = 0; t < tensors.size(); ++t) {
        wrong += benchmark::count_wrong({tensors[t].data(), tensors[t].size()},
                                        [&](std::size_t i) { return summed_value(t + i, ranks_); });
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

}  // namespace benchmark
