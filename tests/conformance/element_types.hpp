// Checks every element type, and the operations that only some types have.
#pragma once

#include <cmath>
#include <complex>
#include <cstdint>
#include <functional>
#include <limits>
#include <string_view>
#include <vector>

#include "conformance/model.hpp"
#include "conformance/reductions.hpp"
#include "conformance/sparse.hpp"

namespace conformance {

template <class T, class Comm>
void bitwise_ops_on(Comm& comm) {
  for (const reduce_op op : bitwise_ops) {
    for (const std::size_t count : {3, 5003}) {
      const data_set<T> data{count, op};
      tensor<T> values = data.input(comm.rank(), count);
      comm.allreduce(values.view(), {.op = op});
      expect_reduced(values.view(), data, everyone(comm.size()));
    }
  }
}

template <class Comm>
void bitwise_reductions(Comm& comm) {
  bitwise_ops_on<bool>(comm);
  bitwise_ops_on<std::int8_t>(comm);
  bitwise_ops_on<std::uint16_t>(comm);
  bitwise_ops_on<std::int32_t>(comm);
  bitwise_ops_on<std::uint64_t>(comm);
  reducescatter_rows<std::int8_t>(comm, reduce_op::bit_xor, 300, 17);
}

/// Two sets of real numbers give the parts. A stride of 2 makes the tensor take the staged path.
template <class Real, class Comm>
void complex_sums(Comm& comm) {
  using complex = std::complex<Real>;
  const std::vector<int> all = everyone(comm.size());
  for (const reduce_op op : {reduce_op::sum, reduce_op::average}) {
    const data_set<Real> real{1, op};
    const data_set<Real> imaginary{2, op};
    const auto own = [&](std::size_t i) {
      return complex(real.at(comm.rank(), i), imaginary.at(comm.rank(), i));
    };
    const auto reduced = [&](std::size_t i) {
      return complex(real.reduced(all, i), imaginary.reduced(all, i));
    };
    for (const std::size_t count : {1, 67, 5003}) {
      std::vector<complex> values(count);
      std::vector<complex> spaced(2 * count);
      for (std::size_t i = 0; i < count; ++i) {
        values[i] = spaced[2 * i] = own(i);
      }
      const std::size_t first = hvcore::shard_rows(count, comm.rank(), comm.size()).first;
      const tensor<complex> shard = comm.reducescatter(tensor_view(values), {.op = op});
      expect_elements(shard.view(), [&](std::size_t i) { return reduced(first + i); });
      comm.allreduce(tensor_view(values), {.op = op, .prescale = 2, .postscale = -4});
      expect_elements(tensor_view(values), [&](std::size_t i) { return reduced(i) * Real{-8}; });
      comm.allreduce(tensor_view<complex>(spaced.data(), {count}, {2}),
                     {.op = op, .compression = hvcore::compression::float16});
      expect_elements(tensor_view(spaced),
                      [&](std::size_t i) { return i % 2 == 0 ? reduced(i / 2) : complex(); });
    }
  }
}

template <class Comm>
void float8_overflows_only_in_its_result(Comm& comm) {
  using hvcore::float8_e4m3;
  using hvcore::float8_e5m2;
  const hvcore::allreduce_options average{.op = reduce_op::average};
  expect_uniform(comm, float8_e4m3(448), average, equals(float8_e4m3(448)));
  expect_uniform(comm, float8_e5m2(57344), average, equals(float8_e5m2(57344)));
  expect_uniform(comm, float8_e4m3(448), {.postscale = 2},
                 [](float8_e4m3 sum) { return std::isnan(static_cast<float>(sum)); });
  expect_uniform(comm, float8_e5m2(-57344), {.postscale = 2},
                 equals(float8_e5m2(-std::numeric_limits<float>::infinity())));
}

template <class Comm>
void unsuitable_ops_are_refused(Comm& comm) {
  const auto expect_refused = [&](auto value, const hvcore::allreduce_options& options,
                                  std::string_view cause) {
    expect_error<hvcore::usage_error>([&] { comm.allreduce(tensor_view(&value, {}), options); },
                                      {cause});
  };
  const std::complex<float> complex;
  expect_refused(1.0F, {.op = reduce_op::bit_or}, "bit_or needs integers or bool, not float32");
  expect_refused(1, {.op = reduce_op::bit_and, .prescale = 2}, "bit_and cannot be scaled");
  expect_refused(complex, {.op = reduce_op::bit_xor}, "integers or bool, not complex64");
  expect_refused(complex, {.op = reduce_op::product}, "but has no product");
  expect_refused(complex, {.op = reduce_op::adasum}, "but has no adasum");
}

template <class Comm>
void a_joined_rank_is_neutral_for_every_type(Comm& comm) {
  if (comm.rank() != 0) {
    const int active = comm.size() - 1;
    expect_uniform(comm, 0x5a, {.op = reduce_op::bit_and}, equals(0x5a));
    expect_uniform(comm, 0x5a, {.op = reduce_op::bit_or}, equals(0x5a));
    expect_uniform(comm, 0x5a, {.op = reduce_op::bit_xor}, equals(active % 2 * 0x5a));
    const std::complex<float> complex(1, -2);
    expect_uniform(comm, complex, {}, equals(complex * static_cast<float>(active)));
    expect_uniform(comm, hvcore::float8_e4m3(3), {},
                   equals(hvcore::float8_e4m3(3 * static_cast<float>(active))));
  }
  comm.join();
}

template <class Comm>
void opaque_types_must_agree(Comm& comm) {
  struct point {
    float x, y;
  } position{};
  struct span {
    int first, last;
  } range{};
  if (comm.size() == 1) {
    return;
  }
  const auto expect_mismatch = [](const std::function<void()>& call) {
    expect_error<hvcore::mismatch_error>(call, {"8 bytes (point)", "8 bytes (span)"});
  };
  if (comm.rank() == 0) {
    expect_mismatch([&] { comm.broadcast(tensor_view(&position, {})); });
  } else {
    expect_mismatch([&] { comm.broadcast(tensor_view(&range, {})); });
  }
  if constexpr (hvcore::messaging_backend<typename Comm::backend_type>) {
    if (comm.rank() == 0) {
      comm.send(tensor_view(&position, {}), 1);
    } else if (comm.rank() == 1) {
      expect_mismatch([&] { comm.recv(tensor_view(&range, {}), 0); });
    }
  }
}

template <class Comm>
void allreduce_of_every_type(Comm& comm) {
  allreduce_with_every_op<float>(comm);
  allreduce_with_every_op<double>(comm);
  allreduce_with_every_op<hvcore::float16>(comm);
  allreduce_with_every_op<hvcore::bfloat16>(comm);
  allreduce_with_every_op<std::int8_t>(comm);
  allreduce_with_every_op<std::int16_t>(comm);
  allreduce_with_every_op<std::int32_t>(comm);
  allreduce_with_every_op<std::int64_t>(comm);
  allreduce_with_every_op<std::uint8_t>(comm);
  allreduce_with_every_op<std::uint16_t>(comm);
  allreduce_with_every_op<std::uint32_t>(comm);
  allreduce_with_every_op<std::uint64_t>(comm);
  allreduce_with_every_op<bool>(comm);
  allreduce_with_every_op<hvcore::float8_e4m3>(comm);
  allreduce_with_every_op<hvcore::float8_e5m2>(comm);
  reducescatter_rows<hvcore::float8_e4m3>(comm, reduce_op::average, 300, 17);
  float8_overflows_only_in_its_result(comm);
  complex_sums<float>(comm);
  complex_sums<double>(comm);
  sparse_complex_rows_add_up(comm);
  bitwise_reductions(comm);
  unsuitable_ops_are_refused(comm);
  a_joined_rank_is_neutral_for_every_type(comm);
  opaque_types_must_agree(comm);
}

}  // namespace conformance
