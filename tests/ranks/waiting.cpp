#include <sched.h>

#include <chrono>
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
