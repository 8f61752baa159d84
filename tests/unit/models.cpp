#include "../../benchmarks/models.hpp"

#include "support/catch.hpp"

TEST_CASE("the benchmark's models have their published sizes") {
  const auto elements_in = [](const benchmark::model& parameters) {
    std::size_t total = 0;
    for (const benchmark::parameter& each : parameters) {
      total += hvcore::detail::element_count(each.extents, 1);
    }
    return total;
  };
  CHECK(benchmark::resnet50().size() == 161);
  CHECK(elements_in(benchmark::resnet50()) == 25'557'032);
  CHECK(benchmark::gpt2_small().size() == 148);
  CHECK(elements_in(benchmark::gpt2_small()) == 124'439'808);
}
