// Tests the order and the shares that the sampler hands out.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <numeric>
#include <vector>

#include <hvcore/training/sampler.hpp>

#include "support/catch.hpp"
#include "support/expect.hpp"

namespace {

using indices = std::vector<std::int64_t>;

/// Returns the samples of the next `most` batches, or of the rest of the epoch. Each of `size`
/// ranks takes its share from its own copy of the sampler.
indices take_batches(hvcore::sampler& source, int size, std::size_t most = SIZE_MAX) {
  indices all;
  for (bool goes_on = true; goes_on && most-- != 0;) {
    const hvcore::sampler before = source;
    double weights = 0;
    for (int rank = 0; rank < size; ++rank) {
      source = before;
      const hvcore::batch_share share = source.next(rank, size).value_or(hvcore::batch_share{});
      REQUIRE((rank == 0 || goes_on == (share.batch_size != 0)));
      goes_on = share.batch_size != 0;
      all.insert(all.end(), share.indices.begin(), share.indices.end());
      weights += share.weight;
    }
    REQUIRE(std::abs(weights - size) < 1e-9);
  }
  return all;
}

}  // namespace

TEST_CASE("an epoch has each sample once, in an order that the ranks do not change") {
  const std::size_t samples = GENERATE(1, 2, 16, 17, 1000);
  hvcore::sampler one({.samples = samples, .batch_size = 8, .seed = 3});
  hvcore::sampler many = one;
  for (int epoch = 0; epoch < 2; ++epoch) {
    indices order = take_batches(one, 1);
    indices resumed = take_batches(many, 5, 1);
    hvcore::sampler later({.samples = samples, .batch_size = 3, .seed = 3});
    later.position() = many.position();
    std::ranges::copy(take_batches(later, 2), std::back_inserter(resumed));
    many.position() = later.position();
    CHECK(resumed == order);

    indices all(samples);
    std::iota(all.begin(), all.end(), 0);
    std::ranges::sort(order);
    CHECK(order == all);
  }
}

TEST_CASE("the order is that of every release, and depends on the seed and the epoch") {
  hvcore::sampler source({.samples = 10, .batch_size = 4});
  CHECK(take_batches(source, 1) == indices{3, 6, 0, 1, 5, 8, 2, 9, 7, 4});
  CHECK(take_batches(source, 1) == indices{0, 9, 1, 2, 5, 3, 8, 4, 7, 6});
  hvcore::sampler other({.samples = 10, .batch_size = 4, .seed = 1});
  CHECK(take_batches(other, 1) == indices{6, 3, 4, 1, 0, 2, 9, 7, 8, 5});
}

TEST_CASE("every sample is as likely in every place") {
  hvcore::sampler source({.samples = 5, .batch_size = 5});
  std::array<std::array<int, 5>, 5> counts{};
  for (int epoch = 0; epoch < 5000; ++epoch) {
    for (std::size_t place = 0; const std::int64_t index : take_batches(source, 1)) {
      ++counts[place++][index];
    }
  }
  for (const std::array<int, 5>& place : counts) {
    CHECK((std::ranges::min(place) > 880 && std::ranges::max(place) < 1120));
  }
}

TEST_CASE("the last batch may be dropped, the data may be huge, and bad arguments are rejected") {
  hvcore::sampler plain({.samples = 5, .batch_size = 2, .shuffle = false, .drop_last = true});
  CHECK(plain.batches_per_epoch() == 2);
  CHECK(take_batches(plain, 2) == indices{0, 1, 2, 3});

  hvcore::sampler huge({.samples = std::size_t{1} << 50, .batch_size = 8});
  CHECK(std::ranges::max(take_batches(huge, 2, 1)) > std::int64_t{1} << 40);

  using hvcore::usage_error;
  test::expect_error<usage_error>([] { return hvcore::sampler({.samples = 5}); }, {"no batch"});
  test::expect_error<usage_error>([&] { return plain.next(2, 2); }, {"rank 2"});
  plain.position().sample = 6;
  test::expect_error<usage_error>([&] { return plain.next(0, 1); }, {"sample 6"});
}
