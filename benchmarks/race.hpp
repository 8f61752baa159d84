// Timing several ways to do one job, fairly.
//
// What a cache line costs to move between two cores can change threefold within a minute, so
// contenders take turns. Inputs are rewritten before every call, as a trainer's are, and every
// result is checked. A call's time is the slower rank's.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <hvcore/backends/mpi.hpp>

namespace benchmark {

struct contender {
  std::string name;
  std::function<void()> prepare;
  std::function<void()> run;
  std::function<std::size_t()> count_wrong;
};

struct result {
  double median = 0;  ///< Seconds.
  double lower_quartile = 0;
  double upper_quartile = 0;
  std::vector<double> times{};  ///< Of each call, in order.
  unsigned long wrong = 0;      ///< Elements, over all calls and ranks.
};

inline std::vector<result> race(std::span<const contender> contenders, int turns, int calls) {
  std::vector<std::vector<double>> times(contenders.size());
  std::vector<result> results(contenders.size());
  for (int turn = 0; turn < turns; ++turn) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      for (int call = -1; call < calls; ++call) {  // The first of a turn only warms up.
        contenders[i].prepare();
        MPI_Barrier(MPI_COMM_WORLD);
        const auto start = std::chrono::steady_clock::now();
        contenders[i].run();
        const hvcore::seconds elapsed = std::chrono::steady_clock::now() - start;
        MPI_Barrier(MPI_COMM_WORLD);
        results[i].wrong += contenders[i].count_wrong();
        if (call >= 0) {
          times[i].push_back(elapsed.count());
        }
      }
    }
  }
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    std::vector<double>& all = times[i];
    MPI_Allreduce(MPI_IN_PLACE, all.data(), static_cast<int>(all.size()), MPI_DOUBLE, MPI_MAX,
                  MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &results[i].wrong, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
    results[i].times = all;
    std::sort(all.begin(), all.end());
    results[i].lower_quartile = all[all.size() / 4];
    results[i].median = all[all.size() / 2];
    results[i].upper_quartile = all[3 * all.size() / 4];
  }
  return results;
}

/// The median, over calls that took turns, of how many times faster `own` was. It resolves
/// differences that are small beside the machine's drift.
inline double paired_speed_up(const result& own, const result& other) {
  std::vector<double> ratios(own.times.size());
  std::ranges::transform(other.times, own.times, ratios.begin(), std::divides());
  std::ranges::sort(ratios);
  return ratios[ratios.size() / 2];
}

/// For one turn with tensors of this size.
inline int calls_for(std::size_t bytes) {
  return static_cast<int>(std::clamp<std::size_t>((32 << 20) / bytes, 1, 300));
}

inline bool all_right(std::span<const result> results) {
  return std::ranges::all_of(results, [](const result& each) { return each.wrong == 0; });
}

/// Element `index` of a rank's input. Small whole numbers, so that sums are exact in any order.
inline float input_value(std::size_t index, int rank) {
  return static_cast<float>(static_cast<int>(index & 0xffff) + 3 * rank);
}

inline float summed_value(std::size_t index, int ranks) {
  const int sum = static_cast<int>(index & 0xffff) * ranks + 3 * ranks * (ranks - 1) / 2;
  return static_cast<float>(sum);
}

template <class Value>
void fill(std::span<float> data, Value value) {
  for (std::size_t i = 0; i < data.size(); ++i) {
    data[i] = value(i);
  }
}

template <class Value>
std::size_t count_wrong(std::span<const float> data, Value expected) {
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < data.size(); ++i) {
    wrong += data[i] != expected(i) ? 1 : 0;
  }
  return wrong;
}

/// A main function. MPI starts as most programs start it, so that it pays for no thread safety.
inline int run_main(const std::function<bool()>& body) {
  MPI_Init(nullptr, nullptr);
  bool succeeded = false;
  try {
    succeeded = body();
  } catch (const std::exception& problem) {
    std::fprintf(stderr, "%s\n", problem.what());
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  MPI_Finalize();
  return succeeded ? 0 : 1;
}

}  // namespace benchmark
