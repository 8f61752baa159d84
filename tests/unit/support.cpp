#include <map>
#include <random>
#include <string>
#include <vector>

#include <hvcore/detail/support/hash.hpp>
#include <hvcore/detail/support/hash_table.hpp>
#include <hvcore/detail/support/json.hpp>

#include "support/catch.hpp"

TEST_CASE("the hash of a job is the same in every release") {
  const auto hash = [](const std::string& job) {
    return hvcore::detail::hasher().add(job).value();
  };
  CHECK(hash("") == 0x230efce2f138b908);
  CHECK(hash("j") == 0xbf58be0a240db180);
  CHECK(hash("job") == 0x46b275efec59beec);
  CHECK(hash("job-12") == 0xa80ea50c6b478e3f);
  CHECK(hash("a job with a long name") == 0x4654185682ad889b);
}

TEST_CASE("the hash table behaves as a map, with keys that collide") {
  hvcore::detail::hash_table<int> table;
  std::map<std::uint64_t, int> model;
  std::mt19937 random(1);
  for (int step = 0; step < 20'000; ++step) {
    const std::uint64_t key = 1 + random() % 200 * 37;  // About seven keys to a home.
    const int* found = table.find(key);
    REQUIRE((found != nullptr ? *found : -1) == (model.contains(key) ? model[key] : -1));
    if (random() % 2 == 0) {
      table[key] = model[key] = step;
    } else {
      table.erase(key);
      model.erase(key);
    }
  }
  CHECK(table.size() == model.size());
}

TEST_CASE("users' text cannot forge a log line") {
  CHECK(hvcore::detail::in_quotes("a\nb\x1b[0m") == R"('a\x0ab\x1b[0m')");
  CHECK(hvcore::detail::in_quotes(std::string(1000, 'x')).size() < 300);
}

TEST_CASE("lists of ranks are short") {
  CHECK(hvcore::detail::rank_list(std::vector{3}) == "rank 3");
  CHECK(hvcore::detail::rank_list(std::vector{0, 1, 2, 5, 7, 8}) == "ranks 0-2, 5, 7-8");
}
