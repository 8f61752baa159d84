// Checks Adasum against its definition.
#pragma once

#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "conformance/model.hpp"
#include "conformance/reductions.hpp"

namespace conformance {

/// Computes Adasum by its definition. The ranks are split at the largest power of two below their
/// number.
// NOLINTNEXTLINE(misc-no-recursion)
inline std::vector<double> adasum_of(const data_set<float>& data, std::span<const int> ranks,
                                     std::size_t count) {
  if (ranks.size() == 1) {
    const tensor<float> input = data.input(ranks.front(), count);
    return {input.begin(), input.end()};
  }
  const std::size_t left = std::bit_floor(ranks.size() - 1);
  std::vector<double> a = adasum_of(data, ranks.first(left), count);
  const std::vector<double> b = adasum_of(data, ranks.subspan(left), count);
  const auto dot = [](const auto& x, const auto& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
  };
  const double weight_a = 1 - dot(a, b) / (2 * dot(a, a));
  const double weight_b = 1 - dot(a, b) / (2 * dot(b, b));
  for (std::size_t i = 0; i < count; ++i) {
    a[i] = weight_a * a[i] + weight_b * b[i];
  }
  return a;
}

inline void expect_near(const tensor_view<float>& actual, std::span<const double> wanted,
                        double tolerance, const where& at = where::current()) {
  for (std::size_t i = 0; i < actual.size(); ++i) {
    expect(std::abs(actual[i] - wanted[i]) <= tolerance, at);
  }
}

template <class Comm>
void adasum_follows_its_definition(Comm& comm) {
  const std::vector<int> all = everyone(comm.size());
  const hvcore::allreduce_options adasum{.op = reduce_op::adasum};
  // The tensors form one group, so the test fails if they wrongly share their coefficients.
  const data_set<float> data{11};
  tensor<float> short_one = data.input(comm.rank(), 5);
  tensor<float> long_one = data.input(comm.rank(), 3001);
  comm.grouped_allreduce({short_one.view(), long_one.view()}, adasum);
  expect_near(short_one.view(), adasum_of(data, all, 5), 2e-3);
  expect_near(long_one.view(), adasum_of(data, all, 3001), 2e-3);

  data.write(comm.rank(), long_one.view());
  tensor<float> shard = comm.reducescatter(long_one.view(), {.op = reduce_op::adasum});
  const std::vector<double> whole = adasum_of(data, all, 3001);
  const std::size_t first = hvcore::shard_rows(3001, comm.rank(), comm.size()).first;
  expect_near(shard.view(), std::span(whole).subspan(first), 2e-3);
  comm.allreduce(long_one.view(),
                 {.op = reduce_op::adasum, .compression = hvcore::compression::float16});
  expect_near(long_one.view(), whole, 8);

  // Equal inputs give themselves, zeros are neutral, and orthogonal ones add up.
  expect_uniform(comm, 3.0, {.op = reduce_op::adasum, .prescale = 2, .postscale = 5}, equals(30.0));
  expect_uniform(comm, hvcore::float16(comm.rank() == 0 ? 3 : 0), adasum,
                 equals(hvcore::float16(3)));
  std::vector<float> axis(static_cast<std::size_t>(comm.size()));
  axis[static_cast<std::size_t>(comm.rank())] = 2;
  comm.allreduce(tensor_view(axis), adasum);
  expect_elements(tensor_view(axis), [](std::size_t) { return 2.0F; });
}

}  // namespace conformance
