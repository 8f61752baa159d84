// Tests shrink(), by which the survivors go on without a lost rank, on each backend that has it.

#include <atomic>
#include <csignal>
#include <vector>

#include "hosts/support.hpp"
#include "support/scoped_environment.hpp"

using namespace test;

namespace {

hvcore::config short_timeouts() {
  return {.timeout = hvcore::seconds(1),
          .start_timeout = hvcore::seconds(2),
          .log_level = hvcore::log_level::off};
}

template <class Comm>
void expect_survivors(Comm& comm, const std::vector<int>& ranks, int own) {
  expect(std::ranges::equal(comm.parent_ranks(), ranks));
  expect(comm.size() == std::ssize(ranks) && ranks[comm.rank()] == own);
  expect_to_work(comm);
}

/// Makes collective calls until one throws. The victim raises `signal` on the way. The loop has no
/// fixed end, because a rank may learn of the loss as early as in the last call that the victim
/// made.
template <class Comm>
void work_on(Comm& comm, int victim, int signal) {
  for (int step = 0;; ++step) {
    if (comm.rank() == victim && step == 2) {
      std::raise(signal);
    }
    expect_to_work(comm);
  }
}

}  // namespace

TEST_CASE("the survivors go on, down to the last, though rank 0 is the one lost") {
  on_each_shrinking_backend([](auto connect) {
    const auto body = [&](int rank) {
      auto comm = connect(rank, 4, {});
      while (comm.size() > 1) {
        expect_error<hvcore::peer_error>([&] { work_on(comm, 0, SIGKILL); }, {"rank "});
        const int before = comm.rank();
        std::vector<int> rest(comm.size() - 1);
        std::iota(rest.begin(), rest.end(), 1);
        comm = comm.shrink();
        expect_survivors(comm, rest, before);
      }
    };
    run_processes(4, body, {0, 1, 2});
  });
}

TEST_CASE("a second rank dies during the recovery") {
  on_each_shrinking_backend([](auto connect) {
    const auto body = [&](int rank) {
      auto comm = connect(rank, 4, {});
      const auto lost = expect_error<hvcore::peer_error>([&] { work_on(comm, 2, SIGKILL); });
      expect_equal(lost.rank(), 2);
      if (rank == 0) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        std::raise(SIGKILL);
      }
      auto rest = comm.shrink();
      expect_survivors(rest, {1, 3}, rank);
    };
    run_processes(4, body, {0, 2});
  });
}

TEST_CASE("a rank that was stopped is left out, and is told so when it wakes", "[sleeps]") {
  on_each_shrinking_backend([](auto connect) {
    const shared<std::atomic<pid_t>> stopped_rank;
    run_processes(3, [&](int rank) {
      auto comm = connect(rank, 3, short_timeouts());
      if (rank == 1) {
        *stopped_rank = ::getpid();
        expect_error<hvcore::error>([&] { work_on(comm, 1, SIGSTOP); });
        expect_error<hvcore::timeout_error>([&] { return comm.shrink(); }, {"gone on without it"});
        return;
      }
      expect_error<hvcore::timeout_error>([&] { work_on(comm, 1, SIGSTOP); }, {"rank 1"});
      auto rest = comm.shrink();
      expect_survivors(rest, {0, 2}, rank);
      ::kill(*stopped_rank, SIGCONT);
    });
  });
}

TEST_CASE("on a network, a minority goes on only if it is allowed to", "[sleeps]") {
  const std::string address = free_address();
  const std::string allowed_by = GENERATE("nothing", "option", "variable");
  const test::scoped_environment variables{
      {"HVCORE_NEEDS_MAJORITY", allowed_by == "variable" ? "0" : ""}};
  const auto body = [&](int rank) {
    hvcore::communicator comm(hvcore::gloo_backend(at_address(address, rank, 2)), short_timeouts());
    expect_error<hvcore::timeout_error>([&] { work_on(comm, 0, SIGSTOP); });
    if (allowed_by == "nothing") {
      expect_error<hvcore::timeout_error>([&] { return comm.shrink(); },
                                          {"rank 0 did not answer", "needs_majority"});
    } else {
      auto alone = comm.shrink({.needs_majority = allowed_by != "option"});
      expect_survivors(alone, {1}, rank);
    }
  };
  run_processes(2, body, {0});
}

TEST_CASE("a rank may leave a healthy communicator, and the others shrink it") {
  on_each_shrinking_backend([](auto connect) {
    run_processes(3, [&](int rank) {
      auto comm = connect(rank, 3, {});
      if (rank != 1) {
        auto rest = comm.shrink();
        expect_survivors(rest, {0, 2}, rank);
      }
    });
  });
}
