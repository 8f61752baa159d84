// usage: LAUNCHER conformance_any suite|stalls
// HVCORE_BACKEND names the backend. scripts/on-hosts sets HOST_OF_EACH_RANK.

#include <algorithm>
#include <cstdio>
#include <string_view>

#include <hvcore/backends/any.hpp>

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

}  // namespace

int main(int argc, char** argv) try {
  test::expect(argc == 2);
  if (std::string_view(argv[1]) == "stalls") {
    communicator world;
    const auto connect = [](const hvcore::config& settings) { return communicator(settings); };
    conformance::stall_cases(connect, [&] { world.barrier(); }).run();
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
