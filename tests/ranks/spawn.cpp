// Tests both forms of spawn() as a launcher: what they start, what they report and what they end.

#include <nlohmann/json.hpp>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <csignal>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include <hvcore/detail/os/child_process.hpp>
#include <hvcore/supervised_spawn.hpp>

#include "support/ranks.hpp"
#include "support/scratch_file.hpp"

using namespace test;

namespace {

bool has_children() {
  return ::waitpid(-1, nullptr, WNOHANG) != -1;
}

/// Returns the ranks that submitted the call `name` according to a timeline, each with the time.
std::multimap<int, double> submissions(const scratch_file& timeline, const std::string& name) {
  std::multimap<int, double> found;
  for (const nlohmann::json& event : nlohmann::json::parse(std::ifstream(timeline.path()))) {
    if (event.at("ph") == "b" && event.at("name") == name) {
      found.emplace(event.at("pid").get<int>(), event.at("ts").get<double>());
    }
  }
  return found;
}

std::vector<int> ranks_of(const std::multimap<int, double>& calls) {
  std::vector<int> ranks;
  for (const auto& [rank, time] : calls) {
    ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

TEST_CASE("spawn gives each rank its place") {
  const shared<std::atomic<int>> seen;
  const auto body = [&](communicator& comm) {
    expect(comm.size() == 3 && comm.local_size() == 3 && comm.local_rank() == comm.rank());
    expect(comm.cross_size() == 1 && comm.cross_rank() == 0);
    expect_equal(communicator().rank(), comm.rank());
    *seen += 1 << comm.rank();
  };
  run_ranks(3, body, {}, GENERATE(hvcore::rank_kind::process, hvcore::rank_kind::thread));
  CHECK(*seen == 7);
  CHECK(!has_children());
}

TEST_CASE("spawn names the rank that failed first, and why") {
  const hvcore::spawn_options options{
      .ranks = GENERATE(hvcore::rank_kind::process, hvcore::rank_kind::thread)};
  const shared<std::atomic<int>> informed;
  const auto body = [&](communicator& comm) {
    if (comm.rank() == 2) {
      throw std::runtime_error("no such file");
    }
    expect_error<hvcore::peer_error>([&] { comm.barrier(); }, {"rank 2", "no such file"});
    ++*informed;
    comm.barrier();
  };
  expect_error<hvcore::error>([&] { hvcore::spawn(4, body, options); },
                              {"rank 2 failed: no such file"});
  CHECK(*informed == 3);
}

TEST_CASE("spawn stops the other ranks after one exits with a status") {
  const bool returns = GENERATE(true, false);
  const auto body = [&](communicator& comm) {
    if (comm.rank() == 2 && !returns) {
      ::_exit(7);
    }
    return comm.rank() == 2 ? 7 : ::pause();
  };
  expect_error<hvcore::error>([&] { hvcore::spawn(3, body, {.grace = hvcore::seconds(0.1)}); },
                              {"rank 2 failed", "status 7"});
  CHECK(!has_children());
}

TEST_CASE("spawn sees a crash even if the application ignores SIGCHLD") {
  const auto previous = std::signal(SIGCHLD, SIG_IGN);
  CHECK_NOTHROW(hvcore::spawn(2, [](communicator&) {}));
  CHECK_THROWS_AS(hvcore::spawn(2, [](communicator&) { std::raise(SIGKILL); }), hvcore::error);
  std::signal(SIGCHLD, previous);
}

TEST_CASE("spawn waits for the reason of a rank that is slow to unwind", "[sleeps]") {
  const auto body = [](communicator& comm) {
    if (comm.rank() == 0) {
      comm.barrier();
    }
    comm.shutdown();
    std::this_thread::sleep_for(std::chrono::seconds(1));
    throw std::runtime_error("bad batch");
  };
  CHECK_NOTHROW(
      expect_error<hvcore::error>([&] { hvcore::spawn(2, body, {.grace = hvcore::seconds(0.5)}); },
                                  {"rank 1 failed: bad batch"}));
}

TEST_CASE("ranks die with the process that spawned them") {
  REQUIRE(::prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
  const shared<std::array<std::atomic<pid_t>, 2>> ranks;
  {
    const hvcore::detail::child_process launcher([&] {
      hvcore::spawn(2, [&](communicator& comm) {
        (*ranks)[comm.rank()] = ::getpid();
        ::pause();
      });
      return 0;
    });
    await([&] { return (*ranks)[0] != 0 && (*ranks)[1] != 0; });
  }
  for (const pid_t rank : *ranks) {
    int status = 0;
    await([&] { return ::waitpid(rank, &status, WNOHANG) == rank; });
    CHECK(WTERMSIG(status) == SIGKILL);
  }
}

TEST_CASE("spawn refuses an impossible number of ranks") {
  const int size = GENERATE(0, -1, hvcore::max_shm_ranks + 1);
  const auto run = [&] { hvcore::spawn(size, [](communicator&) {}); };
  CHECK_NOTHROW(expect_error<hvcore::usage_error>(run, {"1 to 512 ranks"}));
}

TEST_CASE("spawn refuses a loss policy that it cannot apply") {
  const auto body = [](communicator&) {};
  const int max_losses = GENERATE(-1, 10'001);
  expect_error<hvcore::usage_error>([&] { hvcore::spawn(2, body, {}, {.max_losses = max_losses}); },
                                    {"0 to 10000"});
  expect_error<hvcore::usage_error>(
      [&] { hvcore::spawn(2, body, {.ranks = hvcore::rank_kind::thread}, {}); }, {"processes"});
}

TEST_CASE("with a loss policy, a rank's own exception ends the others after the grace period") {
  const auto body = [](communicator& comm) {
    if (comm.rank() == 1) {
      throw std::runtime_error("bad batch");
    }
    ::pause();
  };
  expect_error<hvcore::error>([&] { hvcore::spawn(3, body, {.grace = hvcore::seconds(0.1)}, {}); },
                              {"rank 1 failed: bad batch"});
  CHECK(!has_children());
}

TEST_CASE("replacements appear in the timeline, each under a number of its own") {
  const scratch_file timeline("replacements.json");
  const bool is_configured = GENERATE(true, false);
  const shared<std::atomic<int>> losses;
  const auto body = [&](communicator& comm) {
    if (!is_configured && !comm.is_replacement()) {
      comm.start_timeline(timeline.path());
    }
    // Rank 0 dies twice. The second replacement thus joins a group that has the first in it.
    for (int stage = *losses; stage < 2; ++stage) {
      comm.barrier({.name = "stage " + std::to_string(stage)});
      if (comm.rank() == 0) {
        ++*losses;
        std::raise(SIGKILL);
      }
      comm = comm.shrink();
    }
    comm.split(0).barrier({.name = "in a subgroup"});
  };
  hvcore::spawn_options options{.settings{.log_level = hvcore::log_level::off}};
  options.settings.timeline = is_configured ? timeline.path().string() : "";
  hvcore::spawn(3, body, options, {.max_losses = 2});

  std::multimap<int, double> middle = submissions(timeline, "stage 1");
  middle.erase(1);  // This rank was killed, perhaps before it could write its last events.
  const std::multimap<int, double> last = submissions(timeline, "in a subgroup");
  REQUIRE(ranks_of(middle) == std::vector{2, 3});
  REQUIRE(ranks_of(last) == std::vector{2, 3, 4});

  // On a common time axis, the second replacement's call comes after the stage before its start.
  CHECK(last.find(4)->second > middle.find(2)->second);
}
