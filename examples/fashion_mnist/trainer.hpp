// Data-parallel training. Every rank shuffles alike and takes its share of each batch, so any
// number of ranks computes the same step.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/communicator.hpp>

#include "dataset.hpp"
#include "model.hpp"
#include "options.hpp"

namespace fashion {

struct job {
  options chosen;
  dataset training;
  dataset test;
};

template <network Network, class Communicator>
class trainer {
 public:
  explicit trainer(Communicator& comm) : comm_(comm), parameters_(comm), model_(parameters_) {
    std::mt19937 random(static_cast<unsigned>(comm.rank()));
    for (std::size_t layer = 0; layer < depth; ++layer) {
      const auto& weight = parameters_.weight(layer);
      model_.write(weight.value, initial_weights(layer, random));
      comm_.broadcast(weight.value, {.name = weight.name, .root = 0, .stream = model_.stream()});
    }
  }

  void train(const dataset& training, const dataset& test, const options& chosen) {
    const std::size_t batch = std::min<std::size_t>(chosen.batch, training.size());
    const std::size_t steps_per_epoch = training.size() / batch;
    const std::size_t planned = steps_per_epoch * chosen.epochs;
    const std::size_t steps = chosen.steps != 0 ? chosen.steps : planned;
    const std::size_t report_every = chosen.steps != 0 ? 1 : 100;
    say("Training on %zu images with %d rank(s)\n", training.size(), comm_.size());

    std::vector<std::size_t> order = in_order(training);
    std::mt19937 random(1);  // NOLINT(cert-msc*): every rank must shuffle alike.
    const auto start = std::chrono::steady_clock::now();
    double recent_loss = 0;
    for (std::size_t step = 0; step < steps; ++step) {
      const std::size_t place = step % steps_per_epoch;
      if (place == 0) {
        std::shuffle(order.begin(), order.end(), random);
      }
      const float progress =
          static_cast<float>(step) / static_cast<float>(std::max(steps, planned));
      recent_loss += run_step(training, std::span(order).subspan(place * batch, batch),
                              0.05F * (1 - progress));
      if ((step + 1) % report_every == 0) {
        say("  step %5zu of %zu: loss %.6f\n", step + 1, steps,
            std::exchange(recent_loss, 0) / static_cast<double>(report_every));
      }
      if (place + 1 == steps_per_epoch || step + 1 == steps) {
        const double accuracy = accuracy_on(test);
        const hvcore::seconds elapsed = std::chrono::steady_clock::now() - start;
        say("Epoch %zu: test accuracy %.2f%% after %.1f s\n", step / steps_per_epoch + 1,
            100 * accuracy, elapsed.count());
      }
    }
    check_replicas();
  }

 private:
  /// Returns the batch's mean loss.
  double run_step(const dataset& data, std::span<const std::size_t> batch, float learning_rate) {
    const double per_example = 1 / static_cast<double>(batch.size());
    double loss = model_.forward(data, own_share(batch)).loss;

    // Each gradient is on its way while backpropagation computes the next.
    std::vector<hvcore::request> requests;
    const auto submit = [&](const auto& tensor, const std::string& name) {
      requests.push_back(comm_.allreduce_async(
          tensor, {.name = name, .postscale = per_example, .stream = model_.stream()}));
    };
    submit(hvcore::tensor_view(&loss, {}), "loss");
    model_.backward([&](const auto& done) { submit(done.gradient, done.name); });
    hvcore::wait_all(requests, model_.stream());

    model_.update(learning_rate);
    return loss;
  }

  double accuracy_on(const dataset& data) {
    double correct = model_.forward(data, own_share(in_order(data))).correct;
    comm_.allreduce(hvcore::tensor_view(&correct, {}), {.name = "correct"});
    return correct / static_cast<double>(data.size());
  }

  void check_replicas() {
    std::string own;
    for (const auto& each : parameters_.all()) {
      own.append(reinterpret_cast<const char*>(model_.read(each.value).data()),
                 each.value.size_bytes());
    }
    const std::vector<std::string> replicas = comm_.allgather_bytes(own);
    if (std::ranges::count(replicas, own) != comm_.size()) {
      throw std::logic_error("the replicas differ");
    }
    say("All %d replica(s) are identical, bit for bit.\n", comm_.size());
  }

  [[nodiscard]] std::span<const std::size_t> own_share(std::span<const std::size_t> all) const {
    const hvcore::row_range own = hvcore::shard_rows(all.size(), comm_.rank(), comm_.size());
    return all.subspan(own.first, own.count);
  }

  static std::vector<std::size_t> in_order(const dataset& data) {
    std::vector<std::size_t> examples(data.size());
    std::iota(examples.begin(), examples.end(), 0);
    return examples;
  }

  template <class... Values>
  void say(const char* format, Values... values) const {
    if (comm_.rank() == 0) {
      std::printf(format, values...);
      std::fflush(stdout);
    }
  }

  Communicator& comm_;
  parameter_set<typename Network::space> parameters_;
  Network model_;
};

template <network Network, class Communicator>
void train(Communicator& comm, const job& work) {
  trainer<Network, Communicator>(comm).train(work.training, work.test, work.chosen);
}

}  // namespace fashion
