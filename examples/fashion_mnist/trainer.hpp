// The data-parallel training loop. Every rank shuffles the data in the same way and takes its share
// of each batch. Any number of ranks therefore computes the same step, and after a rank is lost the
// survivors can repeat that step.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/elastic.hpp>

#include "checkpoint.hpp"
#include "dataset.hpp"
#include "model.hpp"
#include "options.hpp"

namespace fashion {

struct job {
  options chosen;
  dataset training;
  dataset test;
};

/// Trains on one communicator, starting from a checkpoint. A recovery or a resize makes a new
/// trainer.
template <network Network, class Communicator>
class trainer {
 public:
  trainer(Communicator& comm, checkpoint& last)
      : comm_(comm), last_(last), done_(last.done), parameters_(comm), model_(parameters_) {
    for (std::size_t index = 0; const auto& each : parameters_.all()) {
      model_.write(each.value, last.values[index]);
      model_.write(each.velocity, last.velocities[index++]);
    }
  }

  void train(const dataset& training, const dataset& test, const options& chosen) {
    const std::size_t batch = std::min<std::size_t>(chosen.batch, training.size());
    const std::size_t steps_per_epoch = training.size() / batch;
    const std::size_t planned = steps_per_epoch * chosen.epochs;
    const std::size_t steps = chosen.steps != 0 ? chosen.steps : planned;
    const std::size_t report_every = chosen.steps != 0 ? 1 : 100;
    say("Training on %zu images with %d rank(s), after %zu steps\n", training.size(), comm_.size(),
        done_.steps);

    std::vector<std::size_t> order;
    while (done_.steps < steps) {
      const std::size_t epoch = done_.steps / steps_per_epoch;
      const std::size_t place = done_.steps % steps_per_epoch;
      if (place == 0 || order.empty()) {
        order = in_order(training);
        std::shuffle(order.begin(), order.end(), std::mt19937(static_cast<unsigned>(epoch + 1)));
      }
      const float share_done =
          static_cast<float>(done_.steps) / static_cast<float>(std::max(steps, planned));
      run_step(training, std::span(order).subspan(place * batch, batch), 0.05F * (1 - share_done),
               chosen.compression);
      if (done_.steps % report_every == 0) {
        say("  step %5zu of %zu: loss %.6f\n", done_.steps, steps,
            std::exchange(done_.recent_loss, 0) / static_cast<double>(report_every * batch));
      }
      if (place + 1 == steps_per_epoch || done_.steps == steps) {
        end_epoch(epoch, std::span(order).first((place + 1) * batch), test);
      }
      if (done_.steps % commit_every == 0) {
        commit();
      }
    }
    check_replicas();
  }

 private:
  static constexpr std::size_t commit_every = 50;

  void run_step(const dataset& data, std::span<const std::size_t> batch, float learning_rate,
                hvcore::compression method) {
    const double per_example = 1 / static_cast<double>(batch.size());
    const std::span<const std::size_t> own = own_share(batch);
    std::array totals{model_.forward(data, own).loss, fingerprint_of(own)};

    // Each gradient is reduced while backpropagation computes the next.
    std::vector<hvcore::request> requests;
    requests.push_back(comm_.allreduce_async(hvcore::tensor_view(totals), {.name = "totals"}));
    model_.backward([&](const auto& ready) {
      requests.push_back(comm_.allreduce_async(ready.gradient, {.name = ready.name,
                                                                .postscale = per_example,
                                                                .compression = method,
                                                                .stream = model_.stream()}));
    });
    hvcore::wait_all(requests, model_.stream());

    model_.update(learning_rate);
    ++done_.steps;
    done_.recent_loss += totals[0];
    done_.fingerprint += totals[1];
  }

  void end_epoch(std::size_t epoch, std::span<const std::size_t> examples, const dataset& test) {
    if (std::exchange(done_.fingerprint, 0) != fingerprint_of(examples)) {
      throw std::logic_error("an image was skipped or repeated");
    }
    const double accuracy = accuracy_on(test);
    const hvcore::seconds elapsed = std::chrono::steady_clock::now() - last_.started;
    say("Epoch %zu: test accuracy %.2f%% after %.1f s, each of %zu images once\n", epoch + 1,
        100 * accuracy, elapsed.count(), examples.size());
  }

  /// Returns a checksum of the examples, which reveals one that was skipped or repeated. The ranks'
  /// checksums add up exactly to that of the whole batch, however the batch is divided.
  static double fingerprint_of(std::span<const std::size_t> examples) {
    return static_cast<double>(std::accumulate(examples.begin(), examples.end(), examples.size()));
  }

  void commit() {
    last_.done = done_;
    for (std::size_t index = 0; const auto& each : parameters_.all()) {
      std::ranges::copy(model_.read(each.value), last_.values[index].begin());
      std::ranges::copy(model_.read(each.velocity), last_.velocities[index++].begin());
    }
    last_.state.commit();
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
  checkpoint& last_;
  progress done_;
  parameter_set<typename Network::space> parameters_;
  Network model_;
};

template <network Network, class Communicator>
void train(Communicator& comm, const job& work) {
  checkpoint last(work.chosen.checkpoints);
  hvcore::run_elastic(comm, last.state, [&](Communicator& current) {
    trainer<Network, Communicator>(current, last).train(work.training, work.test, work.chosen);
  });
}

}  // namespace fashion
