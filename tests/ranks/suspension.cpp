// Tests that a job which is suspended as a whole goes on when it is resumed.

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

#include <hvcore/detail/os/child_process.hpp>

#include "support/ranks.hpp"

namespace {

/// Stops this rank until 1.5 s have passed, which is longer than the timeout in these tests.
hvcore::detail::child_process suspend_after(std::chrono::milliseconds delay) {
  return hvcore::detail::child_process([delay, rank = ::getpid()] {
    std::this_thread::sleep_for(delay);
    ::kill(rank, SIGSTOP);
    std::this_thread::sleep_for(std::chrono::milliseconds(1500));
    return ::kill(rank, SIGCONT);
  });
}

}  // namespace

TEST_CASE("the time for which a job is suspended does not count towards a timeout", "[sleeps]") {
  const bool is_starting = GENERATE(false, true);
  const hvcore::config settings{.timeout = hvcore::seconds(1.2),
                                .start_timeout = hvcore::seconds(1.2)};
  const std::string job = test::own_job();
  const auto body = [&](test::communicator& comm) {
    comm.barrier();
    auto suspender = suspend_after(std::chrono::milliseconds(50));
    if (comm.rank() == 1) {
      // Rank 0 is waiting when both are suspended, and has to wait a little longer afterwards.
      test::await([&] { return suspender.has_ended(); });
      std::this_thread::sleep_for(std::chrono::milliseconds(400));
    }
    if (is_starting) {
      test::communicator(hvcore::shm_backend({comm.rank(), 2, job}), settings).barrier();
    }
    comm.barrier();
  };
  test::run_ranks(2, body, settings);
}

TEST_CASE("a rank that polls very rarely still times out", "[sleeps]") {
  const test::shared<std::atomic<bool>> has_timed_out;
  const auto body = [&](test::communicator& comm) {
    if (comm.rank() == 1) {
      return test::await([&] { return has_timed_out->load(); });
    }
    hvcore::request lonely = comm.barrier_async();
    const auto poll = [&] {
      while (!lonely.test()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(300));
      }
    };
    test::expect_error<hvcore::timeout_error>(poll, {"missing on rank 1"});
    *has_timed_out = true;
  };
  test::run_ranks(2, body, {.timeout = hvcore::seconds(0.4), .background_thread = false});
}
