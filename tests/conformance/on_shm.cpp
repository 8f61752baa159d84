// Runs the conformance suite on shared memory.
// usage: conformance_shm RANKS processes|threads

#include <cstdio>
#include <string>

#include <hvcore/hvcore.hpp>

#include "conformance/suite.hpp"

int main(int argc, char** argv) try {
  test::expect(argc == 3);
  const bool as_threads = std::string(argv[2]) == "threads";
  for (const hvcore::config& settings : conformance::configurations()) {
    hvcore::spawn(std::stoi(argv[1]),
                  conformance::run_suite<hvcore::communicator<hvcore::shm_backend>>,
                  {.ranks = as_threads ? hvcore::rank_kind::thread : hvcore::rank_kind::process,
                   .settings = settings});
  }
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
