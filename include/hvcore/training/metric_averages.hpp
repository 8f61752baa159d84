#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include <hvcore/communicator.hpp>

namespace hvcore {

/// Weighted means over steps and ranks, such as an epoch's loss. For one thread at a time.
class metric_averages {
 public:
  /// `weight` is usually the number of samples that `value` is the mean of. With none, `value` does
  /// not count, even if it is NaN.
  void add(std::string_view name, double value, double weight = 1) {
    if (!std::isfinite(weight) || weight < 0) {
      detail::raise<usage_error>({"the weight of the metric ", detail::in_quotes(name), " is ",
                                  weight, "; expected a finite number from 0"});
    }
    if (weight != 0) {
      totals_[std::string(name)] += total{value * weight, weight};
    }
  }

  /// Collective. Returns the mean of each metric that any rank has added, and starts afresh.
  template <class Backend>
  std::map<std::string, double> reduce(communicator<Backend>& comm,
                                       const call_options& options = {}) {
    detail::text own;
    for (const auto& [name, sums] : totals_) {
      detail::write_text(own, name);
      detail::write_value(own, sums);
    }
    std::map<std::string, total> all;
    for (const std::string& record : comm.allgather_bytes(own.str(), {.name = options.name})) {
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
