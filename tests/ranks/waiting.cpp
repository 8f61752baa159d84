#include <sched.h>

#include <chrono>
#include <stop_token>
#include <thread>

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

TEST_CASE("a waiting rank notices when the rank that wakes it has come to share its core") {
  const bool wants_one_core = GENERATE(false, true);
  const bool shares = wants_one_core || hvcore::detail::cpu_set::allowed().count() == 1;
  run_ranks(2, [&](communicator& comm) {
    bind_to_allowed_core(shares ? 0 : comm.rank());
    comm.barrier();
    hvcore::detail::woke_beside_rank = false;
    bool has_noticed = false;
    for (int attempt = 0; attempt < 20; ++attempt) {
      if (comm.rank() == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      comm.barrier();
      has_noticed = has_noticed || hvcore::detail::woke_beside_rank;
    }
    expect(comm.rank() == 1 || has_noticed == shares);
  });
}

TEST_CASE("such a rank offers its core as it polls, but stops once a busy thread has taken it") {
  run_ranks(1, [](communicator&) {
    bind_to_allowed_core(0);
    const std::jthread busy([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
      }
    });
    hvcore::detail::woke_beside_rank = true;
    const auto has_stopped = [] { return !hvcore::detail::woke_beside_rank; };
    using hvcore::detail::spin_until;
    expect(
        !spin_until({.budget = std::chrono::milliseconds(50), .makes_room = false}, has_stopped));
    expect(spin_until({.budget = std::chrono::seconds(20)}, has_stopped));
  });
}
