// Checks join and subgroups, in which a rank takes part in only some of the calls.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <future>
#include <span>
#include <vector>

#include "conformance/adasum.hpp"
#include "conformance/model.hpp"
#include "conformance/reductions.hpp"
#include "conformance/widening.hpp"

namespace conformance {

/// In each of three epochs, rank r joins after `steps_of(r)` steps. The cache is warm after the
/// first epoch.
template <class Comm>
void join_epoch_after_epoch(Comm& comm) {
  constexpr std::size_t tensors = 50;
  for (int epoch = 0; epoch < 3; ++epoch) {
    const auto steps_of = [&](int rank) { return 1 + (rank + epoch) % comm.size(); };
    for (int step = 0; step < steps_of(comm.rank()); ++step) {
      std::vector<int> active = everyone(comm.size());
      std::erase_if(active, [&](int rank) { return steps_of(rank) <= step; });
      const int divisor = comm.settings().average_over_joined ? comm.size() : 0;

      std::vector<tensor<float>> floats;
      std::vector<tensor<std::int32_t>> integers;
      std::vector<request_of<Comm>> requests;
      for (std::size_t i = 0; i < tensors / 2; ++i) {
        const reduce_op op = elementwise_ops[i % elementwise_ops.size()];
        floats.push_back(data_set<float>{i, op}.input(comm.rank(), 1 + 40 * i));
        integers.push_back(data_set<std::int32_t>{i, op}.input(comm.rank(), 3));
        requests.push_back(
            comm.allreduce_async(floats[i].view(), {.name = numbered("f", i), .op = op}));
        requests.push_back(comm.allreduce_async(integers[i].view(), {.op = op}));
      }
      requests.clear();
      for (std::size_t i = 0; i < tensors / 2; ++i) {
        const reduce_op op = elementwise_ops[i % elementwise_ops.size()];
        expect_elements(floats[i].view(), [&](std::size_t at) {
          return data_set<float>{i, op}.reduced(active, at, divisor);
        });
        expect_elements(integers[i].view(), [&](std::size_t at) {
          return data_set<std::int32_t>{i, op}.reduced(active, at, divisor);
        });
      }
    }
    expect_equal(steps_of(comm.join()), comm.size());
  }
}

template <class Comm>
void every_collective_with_a_joined_rank(Comm& comm) {
  if (comm.size() == 1 || comm.rank() == 0) {
    expect(comm.join() != 0 || comm.size() == 1);
    return;
  }
  std::vector<int> active = everyone(comm.size());
  active.erase(active.begin());
  const auto ranks = static_cast<std::size_t>(comm.size());
  const data_set<float> data{6};
  tensor<float> values = data.input(comm.rank(), 700 * ranks);

  expect_gathered(comm.allgather(values.view()).view(), data, comm.size(),
                  [&](int rank) { return rank == 0 ? 0 : values.size(); });
  expect(comm.allgather_bytes("x").front().empty());
  expect_reduced(comm.reducescatter(values.view()).view(), data, active, 700 * comm.rank());
  tensor<float> result(values.extents());
  comm.allreduce(values.view(), result.view(), {.op = reduce_op::adasum});
  expect_near(result.view(), adasum_of(data, active, values.size()), 2e-3);
  expect_uniform(comm, 1.5F, {.op = reduce_op::min, .compression = hvcore::compression::float16},
                 equals(1.5F));
  comm.barrier();

  std::vector<std::size_t> splits(ranks, 2);
  expect_error<hvcore::mismatch_error>(
      [&] { return comm.alltoall(values.view(), {.splits = splits}); },
      {"to ranks that have joined"});
  splits.front() = 0;
  expect(comm.alltoall(values.view(), {.splits = splits}).splits == splits);

  expect_error<hvcore::mismatch_error>([&] { return comm.scatter(values.view(), {.root = 1}); },
                                       {"700 rows to ranks that have joined"});
  expect_elements(comm.scatter(values.view(), {.root = 1, .splits = splits}).view(),
                  [&](std::size_t i) { return data.at(1, 2 * (comm.rank() - 1) + i); });
  expect_gathered(comm.gather(values.view(), {.root = 1}).view(), data, comm.size(),
                  [&](int rank) { return rank != 0 && comm.rank() == 1 ? values.size() : 0; });
  const std::span<const int> lower(active.data(), static_cast<std::size_t>(comm.rank() - 1));
  comm.exclusive_scan(values.view(), result.view());
  expect_elements(result.view(),
                  [&](auto i) { return lower.empty() ? 0 : data.reduced(lower, i); });
  const data_set<hvcore::bfloat16> halves{7};
  const tensor<hvcore::bfloat16> narrow = halves.input(comm.rank(), values.size());
  comm.allreduce(narrow.view(), result.view());
  expect_elements(result.view(), float_sum(halves, active));

  const test::phrases joined_root{"needs rank 0, its root, which has joined"};
  expect_error<hvcore::mismatch_error>([&] { comm.broadcast(values.view()); }, joined_root);
  expect_error<hvcore::mismatch_error>([&] { comm.reduce(values.view()); }, joined_root);
  expect_error<hvcore::mismatch_error>([&] { return comm.gather(values.view()); }, joined_root);
  expect_error<hvcore::mismatch_error>([&] { return comm.broadcast_bytes("x"); }, joined_root);
  expect_error<hvcore::mismatch_error>([&] { return comm.split(0); }, {"needs rank 0"});
  expect_input_of(comm.rank(), values.view(), data);
  comm.broadcast(values.view(), {.root = 1});
  expect_input_of(1, values.view(), data);
  expect(comm.join() != 0);
}

/// A backend may let a joined rank add zeros, but they must not show in any result.
template <class Comm>
void a_joined_rank_adds_nothing_to_a_sum(Comm& comm) {
  if (comm.rank() != 0) {
    const auto active = static_cast<float>(comm.size() - 1);
    const auto is_negative_zero = [](float value) {
      return std::bit_cast<std::uint32_t>(value) == 0x8000'0000;
    };
    expect_uniform(comm, std::bit_cast<float>(0x8000'0000), {}, is_negative_zero);
    expect_uniform(comm, 0.0F, {.prescale = -2}, is_negative_zero);
    expect_uniform(comm, 1.0F, {.prescale = 1e39}, [](float sum) { return sum > 1e38F; });
    expect_uniform(comm, 3.0F, {.prescale = 2, .compression = hvcore::compression::bfloat16},
                   equals(6 * active));
    expect_uniform(comm, 1.0F, {.compression = hvcore::compression::int8},
                   [&](float sum) { return std::abs(sum - active) <= active / 125; });
  }
  comm.join();
}

template <class Comm>
void calls_around_a_join(Comm& comm) {
  int shared = 1;
  int own = comm.rank();
  int later = 1;
  // A call that is pending at a join still counts. A call made after the join waits for the join.
  request_of<Comm> before = comm.allreduce_async(tensor_view(&shared, {}), {.name = "shared"});
  request_of<Comm> alone =
      comm.allreduce_async(tensor_view(&own, {}), {.name = numbered("own", comm.rank())});
  auto joined = comm.join_async();
  request_of<Comm> after = comm.allreduce_async(tensor_view(&later, {}));
  after.wait();
  expect(joined.test() && before.test() && alone.test());
  expect(shared == comm.size() && later == comm.size() && own == comm.rank());
  int last = joined.wait();
  const int own_last = last;
  comm.broadcast(tensor_view(&last, {}));
  expect_equal(own_last, last);
}

template <class Comm>
void a_retry_after_a_rejection_precedes_a_join(Comm& comm) {
  int value = 1;
  const tensor_view view(&value, {});
  if (comm.rank() == 0) {
    expect_error<hvcore::usage_error>([&] { comm.broadcast(view, {.name = "x", .root = -1}); });
  } else {
    expect_error<hvcore::mismatch_error>([&] { comm.broadcast(view, {.name = "x"}); });
  }
  auto retry = comm.allreduce_async(view, {.name = "x"});
  comm.join();
  retry.wait();
  expect_equal(value, comm.size());
}

template <class Comm>
void split_by_color_and_key(Comm& comm) {
  const int color = comm.rank() == 2 ? -1 : comm.rank() % 2;
  Comm part = comm.split(color, -comm.rank());
  expect(static_cast<bool>(part) == (color >= 0));
  if (!part) {
    expect_error<hvcore::usage_error>([&] { part.barrier(); }, {"empty"});
    return;
  }
  std::vector<int> members = everyone(comm.size());
  std::erase_if(members, [&](int rank) { return rank == 2 || rank % 2 != color; });
  std::reverse(members.begin(), members.end());
  const int self = comm.rank();
  const tensor<int> found = part.allgather(tensor_view(&self, 1));
  expect(std::vector(found.begin(), found.end()) == members);
  expect_equal(members[static_cast<std::size_t>(part.rank())], self);

  // The result of a split is an ordinary communicator.
  join_epoch_after_epoch(part);
  Comm alone = part.split(part.rank());
  expect(alone.size() == 1 && alone.make_fusion_buffer(100).capacity() == 100);
}

template <class Comm>
void overlapping_subgroups_are_independent(Comm& comm) {
  const int last = comm.size() - 1;
  if (last < 2) {
    return;
  }
  Comm left = comm.subgroup({1, 0});
  Comm right = comm.subgroup({1, last});
  int a = comm.rank();
  int b = comm.rank();
  // Rank 1 has a call pending on `left`, which rank 0 will not make until `right` and then the
  // whole group have finished theirs.
  request_of<Comm> pending;
  if (comm.rank() == 1) {
    pending = left.allreduce_async(tensor_view(&a, {}), {.name = "x"});
  }
  if (right) {
    right.allreduce(tensor_view(&b, {}), {.name = "x"});
    expect_equal(b, 1 + last);
  }
  comm.barrier();
  if (comm.rank() == 0) {
    left.allreduce(tensor_view(&a, {}), {.name = "x"});
  }
  pending.wait();
  expect(!left || a == 1);
}

}  // namespace conformance
