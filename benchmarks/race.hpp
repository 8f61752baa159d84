// Times several ways to do one job, which are called contenders.
//
// The time to move a cache line between two cores can change threefold within a minute, so the
// contenders take turns of a few calls each. Inputs are rewritten before every call, as a trainer's
// are, and every result is checked. The time of a call is that of the slowest rank.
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
  double median = 0;  ///< All times are in seconds.
  double lower_quartile = 0;
  double upper_quartile = 0;
  std::vector<double> times{};  ///< The time of each call, in order.
  unsigned long wrong = 0;      ///< The wrong elements of all calls and ranks.
};

inline std::vector<result> race(std::span<const contender> contenders, int turns, int calls) {
  std::vector<std::vector<double>> times(contenders.size());
  std::vector<result> results(contenders.size());
  for (int turn = 0; turn < turns; ++turn) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      for (int call = -1; call < calls; ++call) {  // A turn's first call only warms up.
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

/// Returns how many times faster `own` was, as the median over pairs of calls of the same turn.
/// That resolves differences which are smaller than the machine's drift.
inline double paired_speed_up(const result& own, const result& other) {
  std::vector<double> ratios(own.times.size());
  std::ranges::transform(other.times, own.times, ratios.begin(), std::divides());
  std::ranges::sort(ratios);
  return ratios[ratios.size() / 2];
}

/// Returns the number of calls in one turn, for tensors of this size.
inline int calls_for(std::size_t bytes) {
  return static_cast<int>(std::clamp<std::size_t>((32 << 20) / bytes, 1, 300));
}

inline bool all_right(std::span<const result> results) {
  return std::ranges::all_of(results, [](const result& each) { return each.wrong == 0; });
}

/// Returns an element of a rank's input. It is a small integer, so sums are exact in any order.
inline float input_value(std::size_t index, int rank) {
  return static_cast<float>(static_cast<int>(index & 0xffff) + 3 * rank);
}

inline float summed_value(std::size_t index, int ranks) {
  const int sum = static_cast<int>(index & 0xffff) * ranks + 3 * ranks * (ranks - 1) / 2;
  return static_cast<float>(sum);
}

/// Calls `visit(index)` for each index below `count`. GCC vectorises the inner loop at -O2 because
/// its length is fixed. Otherwise filling and checking would take longer than the calls.
template <class Visit>
void for_each_index(std::size_t count, Visit visit) {
  constexpr unsigned block = 64;
  std::size_t first = 0;
  for (; first + block <= count; first += block) {
    for (unsigned offset = 0; offset < block; ++offset) {
      visit(first + offset);
    }
  }
  for (; first < count; ++first) {
    visit(first);
  }
}

template <class Value>
void fill(std::span<float> data, Value value) {
  for_each_index(data.size(), [=](std::size_t i) { data[i] = value(i); });
}

template <class Value>
std::size_t count_wrong(std::span<const float> data, Value expected) {
  unsigned wrong = 0;
  for_each_index(data.size(), [&](std::size_t i) { wrong += data[i] != expected(i) ? 1U : 0U; });
  return wrong;
}

/// Runs `body` and returns the exit status. MPI is started without thread support, as in most
/// programs, so that its times include no locking.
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
