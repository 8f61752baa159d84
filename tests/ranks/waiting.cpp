#include <sched.h>

#include <chrono>
#include <stop_token>
#include <thread>
#include <vector>

#include <hvcore/detail/os/cpu_set.hpp>
#include <hvcore/detail/os/spin.hpp>

#include "support/ranks.hpp"

using namespace test;

namespace {

/// Keeps the calling thread to one of its allowed cores, counted from 0.
void bind_to_allowed_core(int place) {
  cpu_set_t cores;
  expect(::sched_getaffinity(0, sizeof(cores), &cores) == 0);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && place-- != 0) {
      CPU_CLR(core, &cores);
    }
  }
  expect(::sched_setaffinity(0, sizeof(cores), &cores) == 0);
}

}  // namespace

TEST_CASE("a waiting rank notices when the rank that wakes it has come to share its core",
          "[alone]") {
  const bool wants_one_core = GENERATE(false, true);
  const bool shares = wants_one_core || hvcore::detail::cpu_set::allowed().count() == 1;
  run_ranks(2, [&](communicator& comm) {
    bind_to_allowed_core(shares ? 0 : comm.rank());
    comm.barrier();
    hvcore::detail::shares_core_with_waker = false;
    bool has_noticed = false;
    for (int attempt = 0; attempt < 20; ++attempt) {
      if (comm.rank() == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      comm.barrier();
      has_noticed = has_noticed || hvcore::detail::shares_core_with_waker;
    }
    expect(comm.rank() == 1 || has_noticed == shares);
  });
}

TEST_CASE("such a rank offers its core as it polls, but stops once a busy thread has taken it",
          "[alone]") {
  run_ranks(1, [](communicator&) {
    bind_to_allowed_core(0);
    const std::jthread busy([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
      }
    });
    hvcore::detail::shares_core_with_waker = true;
    const auto has_stopped = [] { return !hvcore::detail::shares_core_with_waker; };
    using hvcore::detail::spin_until;
    expect(!spin_until({.budget = std::chrono::milliseconds(50), .yields_to_waker = false},
                       has_stopped));
    expect(spin_until({.budget = std::chrono::seconds(20)}, has_stopped));
  });
}

TEST_CASE("a call that the other ranks wait for starts early, and those after it are still fused") {
  const auto body = [&](communicator& comm) {
    const auto await_round_of_rank_0 = [&] {
      await([&] { return comm.backend().exchange_requested(); });
    };
    for (unsigned call = 1; call <= 3; ++call) {
      if (comm.rank() == 0) {
        comm.barrier();
      } else {
        await_round_of_rank_0();
        hvcore::request pending = comm.barrier_async();
        await([&] { return comm.stats().calls == call; });
        std::this_thread::sleep_for(std::chrono::milliseconds(1));  // This stands for other work.
        pending.wait();
      }
    }

    std::vector<int> values(20, 1);
    std::vector<hvcore::request> requests;
    if (comm.rank() == 1) {
      await_round_of_rank_0();
    }
    for (int& value : values) {
      requests.push_back(comm.allreduce_async(hvcore::tensor_view(&value, {})));
      std::this_thread::sleep_for(std::chrono::milliseconds(comm.rank()));
    }
    hvcore::wait_all(requests);
    expect(values == std::vector<int>(20, 2));
    // There are two batches, unless a slow round lets the progress thread find further calls.
    expect(comm.stats().batches <= 10);
  };
  run_ranks(2, body, {.background_delay = hvcore::seconds(100)});
}
