// Checks the results of allreduce, reduce and reducescatter with the elementwise operations.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "conformance/model.hpp"

namespace conformance {

template <class T, class Comm>
void allreduce_with_every_op(Comm& comm) {
  const std::vector<int> all = everyone(comm.size());
  for (const reduce_op op : elementwise_ops) {
    if (std::same_as<T, bool> && op == reduce_op::average) {
      continue;
    }
    for (const std::size_t count : counts) {
      if (count > 5003 && (op != reduce_op::sum || sizeof(T) != 4)) {
        continue;
      }
      const data_set<T> data{count, op};
      tensor<T> values = data.input(comm.rank(), count);
      tensor<T> result(count);
      comm.allreduce(std::as_const(values).view(), result.view(), {.op = op});
      expect_reduced(result.view(), data, all);
      expect_input_of(comm.rank(), values.view(), data);
      comm.allreduce_async(values.view(), {.name = "in place", .op = op}).wait();
      expect_reduced(values.view(), data, all);
    }
  }
}

/// Reduces a tensor whose elements are all `own`, once as an eager payload and once as a larger
/// transfer. The predicate `right` must accept every element of the result.
template <class T, class Comm, class Right>
void expect_uniform(Comm& comm, T own, const hvcore::allreduce_options& options, Right right,
                    const where& at = where::current()) {
  for (const std::size_t count : {1, 2500}) {
    std::vector<T> values(count, own);
    comm.allreduce(tensor_view(values), options);
    expect(std::all_of(values.begin(), values.end(), right), at);
  }
}

template <class T>
auto equals(T wanted) {
  return [wanted](T value) { return value == wanted; };
}

template <class Comm>
void scalars_and_scaling(Comm& comm) {
  const int size = comm.size();
  const int triangle = size * (size + 1) / 2;
  double scalar = comm.rank() + 1;
  comm.allreduce(tensor_view(&scalar, {}));
  expect_equal(scalar, triangle);

  const auto own = static_cast<float>(comm.rank() + 1);
  expect_uniform(comm, own, {.prescale = 0.5, .postscale = 6},
                 equals(3.0F * static_cast<float>(triangle)));
  expect_uniform(comm, own, {.op = reduce_op::average, .prescale = 2, .postscale = -1},
                 equals(-static_cast<float>(size + 1)));
  expect_uniform(comm, own, {.op = reduce_op::max, .prescale = -1}, equals(-1.0F));
  // Integers are truncated toward zero after each factor, and saturate.
  expect_uniform(comm, -7, {.prescale = 0.5, .postscale = 2.5}, equals(-15 * size / 2));
  expect_uniform(comm, 1 << 20, {.op = reduce_op::min, .postscale = 1e9},
                 equals(std::numeric_limits<int>::max()));
}

template <class Comm>
void averages_are_exact(Comm& comm) {
  using hvcore::float16;
  const hvcore::allreduce_options average{.op = reduce_op::average};
  for (const float16 value : {float16(40000), float16(65504), float16(0x1p-24F)}) {
    expect_uniform(comm, value, average, equals(value));
  }
  const std::int64_t beyond_double = (std::int64_t{1} << 53) + 1;
  expect_uniform(comm, beyond_double, average, equals(beyond_double));
  expect_uniform(comm, INT32_MAX, average, equals(INT32_MAX));
  expect_uniform<std::uint8_t>(comm, 255, average, equals<std::uint8_t>(255));
  expect_uniform(comm, comm.rank() == 0 ? -2 * comm.size() + 1 : 0, average, equals(-1));
}

template <class T, class Comm>
void special_values_reach_everyone(Comm& comm) {
  const auto is_nan = [](T value) { return std::isnan(static_cast<float>(value)); };
  const T infinity(std::numeric_limits<float>::infinity());
  for (const int odd_rank : {0, comm.size() - 1}) {
    const auto own = [&](T special) { return comm.rank() == odd_rank ? special : T(1); };
    for (const reduce_op op : elementwise_ops) {
      expect_uniform(comm, own(T(std::numeric_limits<float>::quiet_NaN())), {.op = op}, is_nan);
    }
    expect_uniform(comm, own(infinity), {.op = reduce_op::average}, equals(infinity));
  }
}

template <class Comm>
void half_types_round_once(Comm& comm) {
  // Above 256, bfloat16 values are 2 apart. Adding each 1 alone would lose it, and an odd total is
  // a tie.
  const int exact = 255 + comm.size();
  const int to_even = exact % 2 == 0 ? exact : (exact + 1) / 4 * 4;
  expect_uniform(comm, hvcore::bfloat16(comm.rank() == 0 ? 256 : 1), {},
                 equals(hvcore::bfloat16(static_cast<float>(to_even))));
}

template <class Comm>
void all_ranks_get_the_same_bits(Comm& comm) {
  hvcore::fusion_buffer buffer = comm.make_fusion_buffer(1 << 20);
  for (const std::size_t count : counts) {
    tensor<float> apart(count);
    for (const tensor_view<float>& values :
         {apart.view(), buffer.template allocate<float>(count)}) {
      for (std::size_t i = 0; i < count; ++i) {
        const std::uint64_t bits = noise(7, static_cast<std::uint64_t>(comm.rank()), i);
        values[i] =
            std::ldexp(static_cast<float>(bits % 2001) / 7 - 142, static_cast<int>(bits % 41));
      }
      comm.allreduce(values, {.op = reduce_op::average, .prescale = 1.1});
      const tensor<float> all = comm.allgather(values);
      expect_elements(all.view(), [&](std::size_t i) { return values[i % count]; });
    }
  }
}

template <class Comm>
void reduce_to_each_root(Comm& comm) {
  for (const std::size_t count : counts) {
    const int root = static_cast<int>(count) % comm.size();
    const data_set<float> data{count, reduce_op::average};
    tensor<float> values = data.input(comm.rank(), count);
    tensor<float> result(comm.rank() == root ? count : 0);
    comm.reduce(values.view(), result.view(), {.op = data.op, .root = root});
    expect_reduced(result.view(), data, everyone(comm.size()));
    expect_input_of(comm.rank(), values.view(), data);

    const data_set<std::int16_t> narrow{count, reduce_op::max};
    tensor<std::int16_t> in_place = narrow.input(comm.rank(), count);
    comm.reduce_async(in_place.view(), {.op = narrow.op, .root = root}).wait();
    expect_reduced(in_place.view(), narrow,
                   comm.rank() == root ? everyone(comm.size()) : std::vector{comm.rank()});
  }
}

template <class T, class Comm>
void reducescatter_rows(Comm& comm, reduce_op op, std::size_t rows, std::size_t columns) {
  // This restates the rule without shard_rows: the lowest ranks get the rows that are left over.
  const auto rank = static_cast<std::size_t>(comm.rank());
  const std::size_t each = rows / comm.size();
  const std::size_t over = rows % comm.size();
  const std::size_t first = (rank * each + std::min(rank, over)) * columns;
  const shape own{each + (rank < over ? 1 : 0), columns};

  const data_set<T> data{rows, op};
  tensor<T> values = data.input(comm.rank(), {rows, columns});
  tensor<T> result = comm.reducescatter(values.view(), {.op = op});
  expect(result.extents() == own);
  expect_reduced(result.view(), data, everyone(comm.size()), first);

  const tensor_view<T> in_place(values.data() + first, own);
  comm.reducescatter_async(values.view(), in_place, {.op = op}).wait();
  expect_reduced(in_place, data, everyone(comm.size()), first);
}

template <class Comm>
void reducescatter_with_every_op(Comm& comm) {
  for (const reduce_op op : elementwise_ops) {
    for (const std::size_t rows : {0, 1, 5, 300}) {
      reducescatter_rows<float>(comm, op, rows, 3);
      reducescatter_rows<std::int8_t>(comm, op, rows, 17);
    }
  }
  reducescatter_rows<float>(comm, reduce_op::sum, 1001, 130);
  reducescatter_rows<float>(comm, reduce_op::sum, 4, 0);
}

}  // namespace conformance
