#pragma once

#include <cstdio>
#include <exception>

#include <hvcore/backends/any.hpp>
#include <hvcore/elastic.hpp>

#include "trainer.hpp"

namespace fashion {

/// Reads the options and the data, and calls `body(communicator&, job)` on every rank.
template <class Body>
int run_program(int argc, char** argv, Body body) try {
  const options chosen = parse_options(argc, argv);
  if (chosen.help) {
    std::puts(usage);
    return 0;
  }
  const job work{chosen, dataset(chosen.data, "train"), dataset(chosen.data, "t10k")};
  const auto run_rank = [&](auto&& comm) { body(comm, work); };

  if (chosen.ranks != 0) {
    hvcore::spawn(chosen.ranks, run_rank, {}, {.max_losses = chosen.ranks - 1, .replace = false});
  } else {
    run_rank(hvcore::communicator<hvcore::any_backend>());
  }
  return 0;
} catch (const hvcore::left_job& reason) {
  std::printf("fashion_mnist: %s\n", reason.what());
  return 0;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "fashion_mnist: %s\n", problem.what());
  return 1;
}

}  // namespace fashion
