// Results on shared memory, bit for bit.

#include <cfenv>
#include <cmath>
#include <random>
#include <vector>

#include "conformance/huge.hpp"
#include "support/ranks.hpp"

using namespace test;
using hvcore::tensor_view;

namespace {

/// Of wildly different sizes, so that the order of a sum shows in its bits.
float ill_conditioned(std::size_t tensor, int rank, std::size_t index) {
  const std::uint64_t bits = conformance::noise(tensor, static_cast<std::uint64_t>(rank), index);
  return std::ldexp(static_cast<float>(bits % 2001) / 7 - 142, static_cast<int>(bits % 41));
}

void sum_in_random_order(communicator& comm, unsigned seed) {
  std::mt19937 random(seed * 100 + static_cast<unsigned>(comm.rank()));
  hvcore::fusion_buffer buffer = comm.make_fusion_buffer(1 << 20);
  std::vector<hvcore::tensor<float>> apart;
  std::vector<tensor_view<float>> views;
  for (const std::size_t count : {1, 2, 17, 100, 1000, 3000, 50'000}) {
    views.push_back(apart.emplace_back(count).view());
    views.push_back(buffer.allocate<float>(count));
  }
  std::vector<int> order = conformance::everyone(static_cast<int>(views.size()));
  std::shuffle(order.begin(), order.end(), random);
  std::vector<hvcore::request> requests;
  for (const std::size_t t : order) {
    for (std::size_t i = 0; i < views[t].size(); ++i) {
      views[t][i] = ill_conditioned(t, comm.rank(), i);
    }
    requests.push_back(comm.allreduce_async(views[t], {.name = std::to_string(t)}));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
  }
  requests.clear();
  for (std::size_t t = 0; t < views.size(); ++t) {
    conformance::expect_elements(views[t], [&](std::size_t i) {
      float sum = ill_conditioned(t, 0, i);
      for (int rank = 1; rank < comm.size(); ++rank) {
        sum += ill_conditioned(t, rank, i);
      }
      return sum;
    });
  }
  expect_equal(comm.stats().mapped_tensors >= 4, true);
}

}  // namespace

TEST_CASE("every sum is in rank order, whatever was fused and whichever method ran") {
  const int size = GENERATE(3, 5);
  for (unsigned run = 0; run < 20; ++run) {
    const std::size_t threshold = std::array{0, 512, 20'000, 1 << 27}[run % 4];
    run_ranks(size, [&](communicator& comm) { sum_in_random_order(comm, run); },
              {.fusion_threshold = threshold, .background_delay = hvcore::seconds(2e-4)});
  }
}

TEST_CASE("back-to-back calls beside a jittery rank never see stale data") {
#if defined(HVCORE_TEST_SANITIZED)
  constexpr int calls = 30'000;
#else
  constexpr int calls = 1'000'000;
#endif
  const auto body = [](communicator& comm) {
    hvcore::fusion_buffer buffer = comm.make_fusion_buffer(4096);
    std::vector<int> apart(600);
    const std::array views{tensor_view(apart.data(), 2), tensor_view(apart),
                           buffer.allocate<int>(600)};
    std::mt19937 random(1);
    for (int call = 0; call < calls; ++call) {
      const tensor_view<int>& values = views[call % 7 % views.size()];
      std::fill_n(values.data(), values.size(), call + comm.rank());
      if (comm.rank() == 1 && random() % 2000 == 0) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 400));
      }
      comm.allreduce(values);
      expect_equal(std::count(values.data(), values.data() + values.size(), 2 * call + 1),
                   values.size());
    }
  };
  run_ranks(2, body, {}, hvcore::rank_kind::thread);
}

TEST_CASE("a thread's rounding mode changes no result, and is kept") {
  run_ranks(2, [](communicator& comm) {
    float value = comm.rank() == 0 ? 1 : 0x1p-30F;
    const int mode = comm.rank() == 0 ? FE_UPWARD : FE_TONEAREST;
    std::fesetround(mode);
    comm.allreduce(tensor_view(&value, {}));
    expect_equal(value, 1);
    const volatile float tiny = 0x1p-30F;
    expect_equal(value + tiny > 1, mode == FE_UPWARD);
  });
}

TEST_CASE("an integer average of equal values is that value, at 49 ranks") {
  run_ranks(49, [](communicator& comm) {
    std::vector<int> ones(1000, 1);
    comm.allreduce(tensor_view(ones), {.op = hvcore::reduce_op::average});
    expect(ones == std::vector<int>(1000, 1));
  });
}

TEST_CASE("counts and offsets go past 2^31", "[huge]") {
  run_ranks(2, conformance::past_two_to_the_31<communicator>);
}
