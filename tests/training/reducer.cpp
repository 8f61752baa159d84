// Tests the gradient reducer, the metric averages and the warm-up.

#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include <hvcore/training.hpp>

#include "support/ranks.hpp"

using namespace test;

namespace {

using hvcore::any_view;
using hvcore::tensor_view;
using reducer = hvcore::gradient_reducer<hvcore::shm_backend>;

template <class T = float>
void add_to(const any_view& gradient, double amount) {
  const tensor_view<T> values = gradient.view<T>();
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = static_cast<T>(static_cast<float>(values[index]) + static_cast<float>(amount));
  }
}

void descend(std::size_t /*index*/, const any_view& value, const any_view& gradient) {
  for (std::size_t index = 0; index < value.size(); ++index) {
    value.view<float>()[index] -= gradient.view<float>()[index];
  }
}

template <class T>
void expect_all(const std::vector<T>& values, double wanted, const where& at = where::current()) {
  for (const T value : values) {
    expect_equal(static_cast<double>(static_cast<float>(value)), wanted, at);
  }
}

}  // namespace

TEST_CASE("steps accumulate, and allow for unused, frozen and shared parameters") {
  const bool sharded = GENERATE(false, true);
  const std::size_t passes = GENERATE(0, 2);
  run_ranks(3, [&](communicator& comm) {
    const auto rank = static_cast<float>(comm.rank());
    std::vector<float> tied(1000, rank), rare(2, rank), never(5, rank);  // NOLINT(*-isolate-*)
    std::vector<int> table(4, comm.rank());
    reducer gradients(comm,
                      {{"embedding", tensor_view(tied.data(), {10, 100})},
                       {"rare", tensor_view(rare)},
                       {"never", tensor_view(never)},
                       {"table", tensor_view(table), true},
                       {"head", tensor_view(tied.data(), {10, 100})}},
                      {.passes_per_step = passes, .sharded = sharded});
    expect(gradients.gradient(0).data() == gradients.gradient(4).data() && table[3] == 0);
    for (int step = 1; step <= 3; ++step) {
      // Only rank 1 marks this gradient. The other ranks must contribute zeros instead.
      add_to(gradients.gradient(1), 300);
      for (int pass = 0; pass < 2; ++pass) {
        for (const std::size_t index : {4, 0}) {
          add_to(gradients.gradient(index), rank);
          gradients.mark_ready(index);
          // A gradient that was sent too early would be reduced during this pause.
          std::this_thread::sleep_for(std::chrono::milliseconds(2));
        }
        gradients.mark_ready(3);
      }
      if (comm.rank() == 1) {
        gradients.mark_ready(1);
      }
      std::vector<std::size_t> updated;
      gradients.step([&](std::size_t index, const any_view& value, const any_view& gradient) {
        updated.push_back(index);
        expect(index != 0 || (value.size() == 1000) != sharded);
        descend(index, value, gradient);
      });
      expect(updated == std::vector<std::size_t>{0, 1} && gradients.was_used(4));
      expect_all(tied, -4 * step);
      expect_all(rare, -100 * step);
      expect_all(never, 0);
    }
    expect(sharded || comm.stats().mapped_tensors >= 3);
  });
}

TEST_CASE("the global norm covers every type, and clips") {
  const bool sharded = GENERATE(false, true);
  run_ranks(2, [&](communicator& comm) {
    std::vector<float> single(11);
    std::vector<hvcore::bfloat16> half(5);
    reducer gradients(comm, {{"a", tensor_view(single)}, {"b", tensor_view(half)}},
                      {.max_norm = 4, .sharded = sharded});
    const double infinity = std::numeric_limits<double>::infinity();
    for (const auto [each, clipped] : {std::array{0.5, 0.5}, {8.0, 1.0}, {infinity, infinity}}) {
      gradients.zero_gradients();
      add_to(gradients.gradient(0), each);
      add_to<hvcore::bfloat16>(gradients.gradient(1), each);
      gradients.mark_ready(0);
      gradients.mark_ready(1);
      expect_equal(gradients.finish().value_or(0), 4 * each);
      expect_equal(gradients.gradient(0).view<float>()[gradients.shard(0).first], clipped);
      expect_equal(static_cast<float>(
                       gradients.gradient(1).view<hvcore::bfloat16>()[gradients.shard(1).first]),
                   clipped);
    }
  });
}

TEST_CASE("compression, Adasum and scales apply, with and without shards") {
  const bool sharded = GENERATE(false, true);
  run_ranks(2, [&](communicator& comm) {
    const auto reduced = [&](hvcore::reducer_options options, std::array<float, 2> own) {
      std::array<float, 2> value{};
      options.sharded = sharded;
      reducer gradients(comm, {{"x", tensor_view(value)}}, options);
      std::ranges::copy(own, gradients.gradient(0).view<float>().data());
      gradients.mark_ready(0);
      gradients.step(descend);
      return std::array{-value[0], -value[1]};
    };
    expect(reduced({.compression = hvcore::compression::bfloat16}, {1.001F, 2}) ==
           std::array{1.F, 2.F});
    expect(reduced({.op = hvcore::reduce_op::sum, .postscale = 3}, {1, 2}) ==
           std::array{6.F, 12.F});
    const auto rank = static_cast<float>(comm.rank());
    expect(reduced({.op = hvcore::reduce_op::adasum}, {rank, 1 - rank}) == std::array{1.F, 1.F});
    expect(reduced({.op = hvcore::reduce_op::adasum}, {1, 2}) == std::array{1.F, 2.F});
  });
}

TEST_CASE("two models with the same names share a communicator, marked from many threads") {
  const auto body = [](communicator& comm) {
    std::array<std::vector<float>, 4> values;
    values.fill(std::vector<float>(500));
    reducer first(comm, {{"w", tensor_view(values[0])}, {"b", tensor_view(values[1])}});
    reducer second(comm, {{"w", tensor_view(values[2])}, {"b", tensor_view(values[3])}});
    for (int step = 0; step < 20; ++step) {
      std::vector<std::jthread> threads;
      for (const std::size_t which : {0, 1, 2, 3}) {
        threads.emplace_back([&, index = comm.rank() == 0 ? which : 3 - which] {
          reducer& model = index < 2 ? first : second;
          add_to(model.gradient(index % 2), static_cast<double>(index));
          model.mark_ready(index % 2);
        });
      }
      threads.clear();
      first.step(descend);
      second.step(descend);
    }
    for (std::size_t index = 0; index < values.size(); ++index) {
      expect_all(values[index], -20.0 * static_cast<double>(index));
    }
  };
  run_ranks(2, body, {}, hvcore::rank_kind::thread);
}

TEST_CASE("a step may be looked at before it is taken, or discarded by all ranks alike") {
  run_ranks(2, [](communicator& comm) {
    std::vector<float> value(4);
    reducer gradients(comm, {{"x", tensor_view(value)}}, {.max_norm = 10});
    for (const bool takes : {false, true}) {
      add_to(gradients.gradient(0), 1);
      gradients.mark_ready(0);
      if (takes) {
        expect(gradients.finish() == 2 && gradients.step(descend) == 2);
      } else {
        gradients.discard();
      }
    }
    expect_all(value, -1);
    const auto disagree = [&] {
      comm.rank() == 0 ? gradients.discard() : void(gradients.finish());
    };
    expect_error<hvcore::mismatch_error>(disagree, {"discarded"});
  });
}

TEST_CASE("ranks need not agree on overlap") {
  run_ranks(2, [](communicator& comm) {
    std::vector<float> weight(100);
    reducer gradients(comm, {{"weight", tensor_view(weight)}}, {.overlap = comm.rank() == 0});
    const std::uint64_t transferred = comm.stats().tensors;
    add_to(gradients.gradient(0), 2 * comm.rank());
    gradients.mark_ready(0);
    comm.barrier();
    expect_equal(comm.stats().tensors, transferred);
    comm.barrier();
    expect_error<hvcore::usage_error>([&] { gradients.zero_gradients(); }, {"finish()"});
    gradients.step(descend);
    expect_all(weight, -1);
  });
}

TEST_CASE("a gradient may lie in the caller's memory, on some ranks and in some steps") {
  const bool sharded = GENERATE(false, true);
  run_ranks(2, [&](communicator& comm) {
    std::vector<float> weight(10'000);
    reducer gradients(comm, {{"weight", tensor_view(weight)}},
                      {.passes_per_step = 2, .max_norm = 100, .sharded = sharded});
    for (int step = 0; step < 3; ++step) {
      std::vector<float> own(weight.size(), 4);
      if (step == comm.rank()) {
        gradients.mark_ready(0, tensor_view(own));
        expect_error<hvcore::usage_error>([&] { gradients.mark_ready(0); }, {"two places"});
        expect_error<hvcore::usage_error>(
            [&] { gradients.mark_ready(0, tensor_view(own.data(), 3)); }, {"10000 float32"});
      } else if (step == 2) {
        add_to(gradients.gradient(0), 2);
        gradients.mark_ready(0);
      }
      expect_equal(gradients.step(descend).value_or(0), 200.0);
      expect_all(weight, -1 - step);
    }
  });
}

TEST_CASE("the caller's memory is checked, holds the result, and is not read by discard()") {
  run_ranks(2, [](communicator& comm) {
    using hvcore::usage_error;
    std::vector<float> values(12);
    reducer gradients(
        comm, {{"a", tensor_view(values.data(), {2, 3})}, {"b", tensor_view(&values[6], 6)}},
        {.overlap = false});
    std::vector<float> own(12, 2);
    const auto mark = [&](std::size_t index, any_view view) {
      return [&gradients, index, view] { gradients.mark_ready(index, view); };
    };
    expect_error<usage_error>(mark(0, tensor_view(own.data(), {3, 2})), {"'a'", "extents"});
    expect_error<usage_error>(mark(0, tensor_view<float>(nullptr, 6)), {"'a'"});
    expect_error<usage_error>(mark(0, tensor_view(values.data(), 6)), {"'a'", "value of 'a'"});
    expect_error<usage_error>(mark(0, tensor_view(&values[6], 6)), {"'a'", "value of 'b'"});
    expect_error<usage_error>(mark(1, tensor_view(&values[5], 6)), {"'b'", "value of 'a'"});
    gradients.mark_ready(0, tensor_view(&own[3], 6));
    expect_error<usage_error>(mark(1, tensor_view(own.data(), 6)), {"'b'", "overlaps", "'a'"});
    expect_error<usage_error>(mark(1, tensor_view(&own[6], 6)), {"'b'", "overlaps", "'a'"});
    own[3] = static_cast<float>(comm.rank());
    gradients.discard();
    expect_equal(own[3], static_cast<float>(comm.rank()));

    if (comm.rank() == 0) {
      gradients.mark_ready(1, tensor_view(&own[6], 6));
    }
    gradients.finish();
    expect_equal(gradients.result(1).view<float>()[0], 1.0F);
  });
}

TEST_CASE("a gradient may lie between values and in their gaps, but not on a strided one") {
  run_ranks(1, [](communicator& comm) {
    std::vector<float> block(8);
    reducer gradients(comm, {{"strided", tensor_view(block.data(), {2}, {3})},
                             {"dense", tensor_view(&block[6], 2)}});
    expect_error<hvcore::usage_error>(
        [&] { gradients.mark_ready(1, tensor_view(block.data(), 2)); }, {"value of 'strided'"});
    gradients.mark_ready(0, tensor_view(&block[1], 2));
    gradients.mark_ready(1, tensor_view(&block[4], 2));
    gradients.finish();
    expect(gradients.result(1).data() == &block[4]);
  });
}

TEST_CASE("a rank that runs out of data can join") {
  run_ranks(2, [](communicator& comm) {
    std::vector<float> value(100);
    reducer gradients(comm, {{"x", tensor_view(value)}}, {.max_norm = 1000});
    for (int step = 0; step <= 2 * comm.rank(); ++step) {
      add_to(gradients.gradient(0), 1);
      gradients.mark_ready(0);
      gradients.step(descend);
    }
    const hvcore::parameter whole{"x", tensor_view(value)};
    hvcore::broadcast_parameters(comm, {&whole, 1}, {.root = comm.join()});
    expect_all(value, -3);
  });
}

TEST_CASE("models that differ between ranks, and misuse, are named") {
  run_ranks(2, [](communicator& comm) {
    std::vector<float> floats(6);
    std::vector<int> integers(6);
    const hvcore::parameter x{"x", tensor_view(floats)};
    const auto make = [&](const std::vector<hvcore::parameter>& all,
                          const hvcore::reducer_options& how = {}) {
      return [&comm, all, how] { return reducer(comm, all, how).size(); };
    };
    const bool is_odd = comm.rank() == 1;
    using hvcore::mismatch_error;
    using hvcore::usage_error;
    expect_error<mismatch_error>(make({{is_odd ? "y" : "x", x.value}}), {"0 has 'x'", "1 has 'y'"});
    expect_error<mismatch_error>(make(std::vector(is_odd ? 0 : 1, x)), {"1 has nothing more"});
    expect_error<mismatch_error>(make({{"x", x.value, is_odd}}), {"frozen"});
    expect_error<mismatch_error>(make({x}, {.sharded = is_odd}), {"no shards"});
    expect_error<usage_error>(make({x, x}), {"'x' is listed twice"});
    expect_error<usage_error>(make({x, {"part", tensor_view(floats.data(), 3)}}), {"where 'x'"});
    expect_error<usage_error>(make({x, {"end", tensor_view(&floats[3], 3)}}), {"overlaps 'x'"});
    expect_error<usage_error>(make({{"n", tensor_view(integers)}}), {"'n' holds int32"});
    expect_error<usage_error>(
        make({{"s", tensor_view(floats.data(), {3}, {2})}}, {.sharded = true}),
        {"'s' is not contiguous"});
    expect_error<usage_error>(make({x}, {.op = hvcore::reduce_op::max}), {"not max"});
    expect_error<usage_error>(make({x}, {.max_norm = 0}), {"max_norm is 0"});

    reducer gradients(comm, {x, {"n", tensor_view(integers), true}});
    expect_error<usage_error>([&] { gradients.mark_ready(2); }, {"no parameter 2"});
    expect_error<usage_error>([&] { return gradients.gradient(1); }, {"'n' is frozen"});
    gradients.mark_ready(0);
    expect_error<usage_error>([&] { gradients.mark_ready(0); }, {"'x'", "passes_per_step"});
    expect_error<usage_error>([&] { gradients.zero_gradients(); }, {"finish()"});
    gradients.finish();
  });
}

TEST_CASE("metrics are weighted over steps and ranks, whoever has them") {
  run_ranks(2, [](communicator& comm) {
    hvcore::metric_averages metrics;
    metrics.add("loss", comm.rank() == 0 ? 1 : 5, comm.rank() == 0 ? 2 : 1);
    metrics.add("loss", comm.rank() == 0 ? 1 : std::nan(""), comm.rank() == 0 ? 1 : 0);
    metrics.add("of rank " + std::to_string(comm.rank()), comm.rank());
    expect(metrics.reduce(comm) ==
           std::map<std::string, double>{{"loss", 2}, {"of rank 0", 0}, {"of rank 1", 1}});
    expect(metrics.reduce(comm).empty());
    expect_error<hvcore::usage_error>([&] { metrics.add("loss", 1, -1); }, {"'loss'"});
  });
}

TEST_CASE("the warm-up rises and then stays") {
  const hvcore::warm_up rate{.from = 1, .to = 3, .steps = 4};
  CHECK(std::array{rate(0), rate(1), rate(4), rate(99)} == std::array{1.0, 1.5, 3.0, 3.0});
  CHECK(hvcore::warm_up{.to = 2}(0) == 2);
}
