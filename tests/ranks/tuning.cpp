#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "support/log_capture.hpp"
#include "support/ranks.hpp"

using namespace test;

namespace {

/// Runs 100 steps in orders of the rank's own, and returns what it has logged.
std::vector<std::string> log_of_steps(communicator& comm, log_capture& log) {
  std::vector<std::size_t> order{0, 1, 2, 3, 4, 5};
  std::vector<std::vector<float>> tensors(order.size());
  std::mt19937 random(static_cast<unsigned>(comm.rank()));
  for (int step = 0; step < 100; ++step) {
    std::ranges::shuffle(order, random);
    std::vector<hvcore::request> requests;
    for (const std::size_t id : order) {
      tensors[id].assign(1 + id * id * 3001, static_cast<float>(step + comm.rank()));
      requests.push_back(
          comm.allreduce_async(hvcore::tensor_view(tensors[id]), {.name = std::to_string(id)}));
    }
    hvcore::wait_all(requests);
    const int sum = comm.size() * step + comm.size() * (comm.size() - 1) / 2;
    for (const std::vector<float>& each : tensors) {
      expect_equal(std::ranges::count(each, static_cast<float>(sum)), each.size());
    }
  }
  return log.lines();
}

}  // namespace

TEST_CASE("autotuning settles within 100 steps, alike on all ranks, and says what to pin") {
  const std::size_t fixed_chunk = GENERATE(0, 8192);
  log_capture log;  // Each process has its own.
  const auto body = [&](communicator& comm) {
    const std::vector<std::string> lines = log_of_steps(comm, log);
    expect_equal(lines.size(), 1);
    expect(lines[0].find("HVCORE_FUSION_THRESHOLD=") != std::string::npos);
    expect((lines[0].find("HVCORE_CHUNK_SIZE=") != std::string::npos) == (fixed_chunk == 0));
    expect(comm.broadcast_bytes(lines[0]) == lines[0]);
  };
  run_ranks(3, body,
            {.chunk_size = fixed_chunk,
             .autotune = true,
             .log_level = hvcore::log_level::info,
             .log = log.sink()});
}
