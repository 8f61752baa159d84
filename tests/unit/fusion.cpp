#include <random>
#include <span>
#include <vector>

#include <hvcore/detail/negotiation/cache.hpp>
#include <hvcore/detail/negotiation/fusion.hpp>

#include "support/catch.hpp"

namespace {

struct item {
  std::uint64_t kind;
  std::size_t bytes;
};

using plan = std::vector<std::vector<int>>;

plan plan_of(std::size_t threshold, const std::vector<item>& items) {
  hvcore::detail::fusion_planner<int> planner;
  for (std::size_t i = 0; i < items.size(); ++i) {
    planner.add(static_cast<int>(i), items[i].kind, items[i].bytes, threshold);
  }
  plan batches;
  planner.drain([&](std::span<const int> each) { batches.emplace_back(each.begin(), each.end()); });
  return batches;
}

}  // namespace

TEST_CASE("fusion gathers items of a kind up to the threshold, in order") {
  const std::vector<item> items{{1, 40}, {2, 10}, {1, 500}, {1, 60},
                                {0, 1},  {0, 1},  {1, 1},   {2, 0}};
  CHECK(plan_of(100, items) == plan{{0, 3}, {1, 7}, {2}, {4}, {5}, {6}});
  CHECK(plan_of(0, items).size() == items.size());
}

TEST_CASE("one-off names do not displace calls that recur") {
  hvcore::detail::descriptor_cache cache(8);
  constexpr std::uint64_t recurring = 1;
  const auto slot = cache.insert(recurring, 1);
  for (std::uint64_t one_off = 2; one_off < 1000; ++one_off) {
    cache.mark_used(slot);
    REQUIRE(cache.insert(one_off << 8, 1) < 8);
    REQUIRE(cache.find(recurring) == slot);
  }
}
