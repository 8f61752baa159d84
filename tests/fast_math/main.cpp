// Checks the promises about bits, NaN and infinity in a program that is compiled with -Ofast. It
// looks at values only through their bits, since the compiler may assume anything about floats.

#include <bit>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

#include <hvcore/hvcore.hpp>
#include <hvcore/training.hpp>

#include "support/expect.hpp"

namespace {

using communicator = hvcore::communicator<hvcore::shm_backend>;
using hvcore::tensor_view;
using test::expect;

constexpr std::uint32_t infinity_bits = 0x7f80'0000;

std::uint32_t bits_of(const float& value) {
  return *reinterpret_cast<const volatile std::uint32_t*>(&value);
}

/// Returns a special value that the compiler cannot see.
template <class Float, class Bits>
Float from_bits(Bits bits) {
  const volatile Bits hidden = bits;
  return std::bit_cast<Float>(static_cast<Bits>(hidden));
}

void fusion_changes_no_bit(communicator& comm, const hvcore::allreduce_options& options) {
  std::mt19937 random(comm.rank());
  std::vector<float> alone(1003);
  for (float& value : alone) {
    value = std::uniform_real_distribution<float>(-1000, 1000)(random);
  }
  std::vector<float> fused = alone;
  std::vector<float> before(37);
  comm.allreduce(tensor_view(alone), options);
  comm.grouped_allreduce({tensor_view(before), tensor_view(fused)}, options);
  for (std::size_t index = 0; index < alone.size(); ++index) {
    test::expect_equal(bits_of(fused[index]), bits_of(alone[index]));
  }
}

void an_infinite_norm_is_only_returned(communicator& comm) {
  std::vector<float> weights(2);
  hvcore::gradient_reducer reducer(comm, {{"w", tensor_view(weights)}}, {.max_norm = 1.0});
  const auto gradient = reducer.gradient(0).view<float>();
  gradient[0] = from_bits<float>(infinity_bits);
  gradient[1] = 3;
  reducer.mark_ready(0);
  reducer.finish();
  expect(bits_of(gradient[0]) == infinity_bits && gradient[1] == 3);
}

void a_scale_that_is_not_finite_is_rejected(communicator& comm) {
  float value = 1;
  const auto nan = from_bits<double>(~std::uint64_t{0});
  test::expect_error<hvcore::usage_error>(
      [&] { comm.allreduce(tensor_view(&value, {}), {.prescale = nan}); });
}

}  // namespace

int main() try {
  hvcore::spawn(5, [](communicator& comm) {
    fusion_changes_no_bit(comm, {.op = hvcore::reduce_op::average});
    fusion_changes_no_bit(comm, {.prescale = 0.3, .postscale = 0.7});
    an_infinite_norm_is_only_returned(comm);
    a_scale_that_is_not_finite_is_rejected(comm);
  });
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
