// Runs hvcore's conformance suite on a backend from outside the library. The suite needs hvcore's
// tests/ directory on the include path.
// usage: custom_backend RANKS

#include <cstdio>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "conformance/suite.hpp"
#include "queue_backend.hpp"

int main(int argc, char** argv) try {
  const int size = argc > 1 ? std::stoi(argv[1]) : 3;
  for (const hvcore::config& settings : conformance::configurations()) {
    const auto shared = std::make_shared<example::shared_state>(size);
    std::vector<std::future<void>> ranks(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks[rank] = std::async(std::launch::async, [&, rank] {
        hvcore::communicator comm(example::queue_backend(shared, rank), settings);
        conformance::run_suite(comm);
      });
    }
    std::ranges::for_each(ranks, &std::future<void>::get);
  }
  std::puts("The backend conforms.");
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
