// Checks the results of reductions whose transfers are compressed.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "conformance/model.hpp"
#include "conformance/reductions.hpp"

namespace conformance {

template <class T, class Transfer, class Comm>
void compress_to(Comm& comm, hvcore::compression method) {
  for (const std::size_t count : {3, 5003}) {
    const data_set<T> data{count};
    tensor<T> values = data.input(comm.rank(), count);
    comm.allreduce(
        values.view(),
        {.op = reduce_op::average, .prescale = 2, .postscale = 1e6, .compression = method});
    expect_elements(values.view(), [&](std::size_t i) {
      float sum = 0;
      for (int rank = 0; rank < comm.size(); ++rank) {
        sum += static_cast<float>(Transfer(static_cast<float>(2 * data.at(rank, i))));
      }
      return static_cast<T>(static_cast<float>(Transfer(sum / static_cast<float>(comm.size())))) *
             T(1e6);
    });
  }
}

template <class Comm>
void compression_in_transfer(Comm& comm) {
  compress_to<float, hvcore::float16>(comm, hvcore::compression::float16);
  compress_to<float, hvcore::bfloat16>(comm, hvcore::compression::bfloat16);
  compress_to<double, hvcore::bfloat16>(comm, hvcore::compression::bfloat16);
  expect_uniform(comm, 123'456'789,
                 {.op = reduce_op::max, .compression = hvcore::compression::float16},
                 equals(123'456'789));
}

/// Checks the bound that docs/api.md gives. Each block of the inputs has its own magnitude, and the
/// last elements of a longer tensor are not finite on one rank.
template <class Comm>
void int8_stays_within_its_bound(Comm& comm) {
  constexpr std::size_t block = 128;
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const std::array specials{infinity, -infinity, std::numeric_limits<float>::quiet_NaN()};
  const auto scale_at = [](std::size_t i) {
    return std::ldexp(1.0F, static_cast<int>(i / block % 9) * 20 - 90);
  };
  for (const std::size_t count : {5, 5003}) {
    const data_set<float> data{count};
    const std::size_t finite = count > block ? count - specials.size() : count;
    std::vector<float> values(count, 0);
    std::vector<double> exact(finite);
    std::vector<double> magnitudes(count / block + 1);  // The sum of each rank's largest.
    for (int rank = 0; rank < comm.size(); ++rank) {
      std::vector<float> largest(magnitudes.size());
      for (std::size_t i = 0; i < finite; ++i) {
        const float value = data.at(rank, i) * scale_at(i);
        values[i] = rank == comm.rank() ? value : values[i];
        exact[i] += value;
        largest[i / block] = std::max(largest[i / block], std::abs(value));
      }
      std::ranges::transform(magnitudes, largest, magnitudes.begin(), std::plus());
    }
    if (comm.rank() == comm.size() - 1) {
      std::copy_n(specials.begin(), count - finite, values.data() + finite);
    }
    comm.allreduce(tensor_view(values), {.op = reduce_op::average,
                                         .prescale = 2,
                                         .postscale = 3,
                                         .compression = hvcore::compression::int8});
    const double factor = 6.0 / comm.size();
    for (std::size_t i = 0; i < finite; ++i) {
      expect(std::abs(values[i] - factor * exact[i]) <= factor * magnitudes[i / block] / 125);
    }
    if (finite < count) {
      expect(values[finite] == infinity && values[finite + 1] == -infinity);
      expect(std::isnan(values[finite + 2]));
    }
    const std::string own(reinterpret_cast<const char*>(values.data()), count * sizeof(float));
    const std::vector<std::string> all = comm.allgather_bytes(own);
    expect_equal(std::ranges::count(all, own), comm.size());
  }
  // It applies to nothing but sums of float.
  expect_uniform(comm, 1001, {.compression = hvcore::compression::int8},
                 equals(1001 * comm.size()));
  expect_uniform(comm, 0.1F, {.op = reduce_op::max, .compression = hvcore::compression::int8},
                 equals(0.1F));
}

}  // namespace conformance
