// Tests where compression::int8 applies. The conformance suite checks the bound on its error.

#include <array>

#include <hvcore/training/gradient_reducer.hpp>

#include "hosts/support.hpp"

using namespace test;

TEST_CASE("a gradient reducer with int8 quantises only what crosses between hosts") {
  const int hosts = GENERATE(1, 2);
  const std::string address = free_address();
  run_processes(4, [&](int rank) {
    hvcore::gloo_backend cross(at_address(address, rank, 4));
    hvcore::communicator comm(hierarchy(std::move(cross), {.domain = rank % hosts}));
    std::array<float, 3> value{};
    hvcore::gradient_reducer gradients(
        comm, {{"x", hvcore::tensor_view(value)}},
        {.op = hvcore::reduce_op::sum, .compression = hvcore::compression::int8});

    // Each of two hosts sums to {126, 1, 0.25}, which has the scale 1. The second element would be
    // lost if the ranks quantised before that sum.
    const std::array<float, 3> own{63, rank < 2 ? 10'000.F : -9'999.F, 0.125F};
    const hvcore::tensor_view<float> gradient = gradients.gradient(0).view<float>();
    std::ranges::copy(own, gradient.data());
    gradients.mark_ready(0);
    gradients.step([&](std::size_t, const hvcore::any_view&, const hvcore::any_view& sum) {
      std::copy_n(sum.view<float>().data(), value.size(), value.begin());
    });
    expect(value == std::array<float, 3>{252, 2, hosts == 1 ? 0.5F : 0});
  });
}
