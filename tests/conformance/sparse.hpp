// Checks the results of sparse_allreduce.
#pragma once

#include <algorithm>
#include <complex>
#include <cstdint>
#include <vector>

#include "conformance/model.hpp"

namespace conformance {

template <class Comm>
void sparse_rows_add_up(Comm& comm) {
  // Rank 1 has no rows. Every other rank has row 1000 twice, and one row of its own.
  const bool has_rows = comm.rank() != 1;
  const std::vector<std::int64_t> indices{1000, comm.size() - comm.rank(), 1000};
  const std::vector<float> rows{1, 2, static_cast<float>(comm.rank()), -1, 10, 20};
  const std::size_t count = has_rows ? 3 : 0;
  const tensor_view own_indices(indices.data(), count);
  const tensor_view own_rows(rows.data(), {count, 2});

  const auto sum = comm.sparse_allreduce(own_indices, own_rows);
  const auto mean =
      comm.sparse_allreduce_async(own_indices, own_rows, {.op = reduce_op::average}).wait();
  std::vector<std::int64_t> wanted_indices;
  std::vector<float> wanted;
  for (int rank = comm.size() - 1; rank >= 0; --rank) {
    if (rank != 1) {
      wanted_indices.push_back(comm.size() - rank);
      wanted.insert(wanted.end(), {static_cast<float>(rank), -1});
    }
  }
  const auto senders = static_cast<float>(wanted_indices.size());
  wanted_indices.push_back(1000);
  wanted.insert(wanted.end(), {11 * senders, 22 * senders});
  expect(std::ranges::equal(sum.indices, wanted_indices));
  expect(std::ranges::equal(mean.indices, wanted_indices));
  expect(sum.rows.extents() == shape{wanted_indices.size(), 2});
  expect_elements(sum.rows.view(), [&](std::size_t i) { return wanted[i]; });
  expect_elements(mean.rows.view(),
                  [&](auto i) { return wanted[i] / static_cast<float>(comm.size()); });
}

template <class Comm>
void sparse_complex_rows_add_up(Comm& comm) {
  using complex = std::complex<float>;
  const std::vector<std::int64_t> indices{7, 2, 7};
  const std::vector<complex> rows{{1, 2}, {3, 4}, {5, 6}, {7, 8}, {10, 20}, {30, 40}};
  const std::vector<complex> wanted{{5, 6}, {7, 8}, {11, 22}, {33, 44}};
  const auto mean = comm.sparse_allreduce(tensor_view(indices), tensor_view(rows.data(), {3, 2}),
                                          {.op = reduce_op::average});
  expect(std::ranges::equal(mean.rows, wanted));
}

}  // namespace conformance
