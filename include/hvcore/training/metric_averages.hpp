// Averages metrics, such as an epoch's loss, over steps and ranks.
#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/support/floating_point.hpp>
#include <hvcore/detail/support/record.hpp>

namespace hvcore {

/// Accumulates a weighted mean for each named metric. Only one thread at a time may use the object.
class metric_averages {
 public:
  /// Adds a value to a metric, without communicating. `weight` is usually the number of samples of
  /// which `value` is the mean. A value with a weight of 0 is ignored, even if it is NaN. Throws
  /// usage_error if the weight is negative or not finite.
  void add(std::string_view name, double value, double weight = 1) {
    if (!detail::is_finite(weight) || weight < 0) {
      detail::raise<usage_error>({"the weight of the metric ", detail::in_quotes(name), " is ",
                                  weight, "; expected a finite number from 0"});
    }
    if (weight != 0) {
      totals_[std::string(name)] += total{value * weight, weight};
    }
  }

  /// Returns the mean, over all ranks, of each metric that any rank has added, and clears the
  /// metrics. Every rank must call it, but the ranks may have added different metrics.
  template <class Backend>
  std::map<std::string, double> reduce(communicator<Backend>& comm,
                                       const call_options& options = {}) {
    std::string own;
    for (const auto& [name, sums] : totals_) {
      detail::write_text(own, name);
      detail::write_value(own, sums);
    }
    std::map<std::string, total> all;
    for (const std::string& record : comm.allgather_bytes(own, {.name = options.name})) {
      for (detail::record_reader reader(record); !reader.empty();) {
        const std::string name(reader.read_text());
        all[name] += reader.read_value<total>();
      }
    }
    totals_.clear();
    std::map<std::string, double> means;
    for (const auto& [name, sums] : all) {
      means[name] = sums.weighted / sums.weight;
    }
    return means;
  }

 private:
  struct total {
    double weighted = 0;
    double weight = 0;

    void operator+=(const total& other) {
      weighted += other.weighted;
      weight += other.weight;
    }
  };

  std::map<std::string, total> totals_;
};

}  // namespace hvcore
