// Runs the conformance suite, the stall cases or the loss of a rank on any_backend.
// usage: LAUNCHER conformance_any suite|stalls|loss
// HVCORE_BACKEND names the backend. scripts/on-hosts sets HOST_OF_EACH_RANK.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <hvcore/backends/any.hpp>
#include <hvcore/detail/support/environment.hpp>

#include "conformance/stalls.hpp"
#include "conformance/suite.hpp"

namespace {

using communicator = hvcore::communicator<hvcore::any_backend>;

void check_hosts_were_found(const communicator& comm) {
  const std::string_view layout = hvcore::detail::variable("HOST_OF_EACH_RANK").value();
  if (!layout.empty()) {
    const std::string_view before = layout.substr(0, comm.rank());
    test::expect_equal(comm.size(), layout.size());
    test::expect_equal(comm.local_size(), std::ranges::count(layout, layout[comm.rank()]));
    test::expect_equal(comm.local_rank(), std::ranges::count(before, layout[comm.rank()]));
  }
}

/// The last rank vanishes while all are busy with large transfers. The others must be told who is
/// missing, and their processes must be able to end.
void lose_a_rank() {
  communicator comm;
  const int victim = comm.size() - 1;
  std::vector<float> values(1 << 22);
  comm.allreduce(hvcore::tensor_view(values));
  if (comm.rank() == victim) {
    std::thread([] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      std::_Exit(0);
    }).detach();
  }
  const auto reduce_for_ever = [&] {
    while (true) {
      comm.allreduce(hvcore::tensor_view(values));
    }
  };
  test::expect_error<hvcore::peer_error>(reduce_for_ever, {"rank " + std::to_string(victim)});
}

}  // namespace

int main(int argc, char** argv) try {
  test::expect(argc == 2);
  if (std::string_view(argv[1]) == "stalls") {
    communicator world;
    const auto connect = [](const hvcore::config& settings) { return communicator(settings); };
    conformance::stall_cases(connect, [&] { world.barrier(); }).run();
    return 0;
  }
  if (std::string_view(argv[1]) == "loss") {
    lose_a_rank();
    return 0;
  }
  for (const hvcore::config& settings : conformance::configurations()) {
    communicator comm(settings);
    check_hosts_were_found(comm);
    conformance::run_suite(comm);
  }
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
