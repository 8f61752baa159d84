#include <cmath>
#include <random>

#include <hvcore/detail/negotiation/tuning.hpp>

#include "support/catch.hpp"

namespace {

using hvcore::detail::transfer_sizes;
using hvcore::detail::tuning_search;

constexpr transfer_sizes usual_sizes{.fusion = 4 << 20, .chunk = 64 << 10};

template <class Time>
transfer_sizes settle(transfer_sizes defaults, Time time) {
  tuning_search search(defaults);
  for (int step = 0; step < tuning_search::most_steps && !search.is_settled(); ++step) {
    search.record(time(search.sizes(), step));
  }
  REQUIRE(search.is_settled());
  return search.sizes();
}

/// A tenth longer for each factor of two away from `ideal`.
double time_near(transfer_sizes ideal, transfer_sizes sizes) {
  const auto distance = [](std::size_t a, std::size_t b) {
    return std::abs(std::log2(static_cast<double>(a) / static_cast<double>(b)));
  };
  return 1 + (distance(sizes.fusion, ideal.fusion) + distance(sizes.chunk, ideal.chunk)) / 10;
}

}  // namespace

TEST_CASE("tuning finds the best sizes through noise") {
  static_assert(tuning_search::most_steps < 95);
  constexpr transfer_sizes ideal{.fusion = 256 << 10, .chunk = 16 << 10};
  for (unsigned seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    std::uniform_real_distribution noise(0.98, 1.02);
    const transfer_sizes found = settle(usual_sizes, [&](transfer_sizes sizes, int) {
      return time_near(ideal, sizes) * noise(random);
    });
    CHECK(found.fusion == ideal.fusion);
    CHECK(found.chunk == ideal.chunk);
  }
}

TEST_CASE("tuning keeps the defaults where they are best, despite drift and outliers") {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    const transfer_sizes found = settle(usual_sizes, [&](transfer_sizes sizes, int step) {
      const double outlier = random() % 20 == 0 ? 10 : 1;
      return time_near(usual_sizes, sizes) * std::pow(0.98, step) * outlier;
    });
    CHECK(found.fusion == usual_sizes.fusion);
    CHECK(found.chunk == usual_sizes.chunk);
  }
}

TEST_CASE("tuning leaves a fixed size alone") {
  const transfer_sizes found = settle({.fusion = 4 << 20}, [](transfer_sizes sizes, int) {
    CHECK(sizes.chunk == 0);
    return static_cast<double>(sizes.fusion);
  });
  CHECK(found.fusion == 64 << 10);
}
