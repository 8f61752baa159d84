// usage: conformance_minimal RANKS

#include <cstdio>
#include <string>

#include <hvcore/hvcore.hpp>

#include "conformance/minimal_backend.hpp"
#include "conformance/suite.hpp"

int main(int argc, char** argv) try {
  test::expect(argc == 2);
  hvcore::spawn(std::stoi(argv[1]), [](hvcore::communicator<hvcore::shm_backend>&) {
    for (const hvcore::config& settings : conformance::configurations()) {
      hvcore::communicator<conformance::minimal_backend> comm(settings);
      conformance::run_suite(comm);
    }
  });
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
