#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <csignal>
#include <stdexcept>

#include "support/ranks.hpp"

using namespace test;

namespace {

bool has_children() {
  return ::waitpid(-1, nullptr, WNOHANG) != -1;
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

TEST_CASE("spawn waits for the reason of a rank that is slow to unwind") {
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
