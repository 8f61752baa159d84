// Measures the cost of half types, averaging and scaling, relative to a float sum of the same size.
// usage: mpirun -n RANKS arithmetic

#include <algorithm>
#include <cstdio>
#include <span>
#include <vector>

#include <hvcore/hvcore.hpp>

#include "race.hpp"

namespace {

using communicator = hvcore::communicator<hvcore::shm_backend>;

/// Returns an allreduce to time, whose result must be `growth` times its input. Every rank gives
/// the same small whole numbers, so that result is exact in every type.
template <class T>
benchmark::contender on(communicator& comm, std::span<std::byte> memory,
                        const hvcore::allreduce_options& options, int growth) {
  const std::span values(reinterpret_cast<T*>(memory.data()), memory.size() / sizeof(T));
  const auto multiples = [](int factor) {
    std::vector<T> pattern;
    pattern.reserve(256);
    for (int i = 0; i < 256; ++i) {
      pattern.push_back(T(static_cast<float>(i % 7 * factor)));
    }
    return pattern;
  };
  const auto prepare = [values, input = multiples(1)] {
    for (std::size_t i = 0; i < values.size(); i += input.size()) {
      std::ranges::copy(input, &values[i]);
    }
  };
  const auto count_wrong = [values, wanted = multiples(growth)] {
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < values.size(); i += wanted.size()) {
      wrong += std::ranges::equal(std::as_bytes(values.subspan(i, wanted.size())),
                                  std::as_bytes(std::span(wanted)))
                   ? 0
                   : wanted.size();
    }
    return wrong;
  };
  const auto run = [=, &comm] { comm.allreduce(hvcore::tensor_view(values), options); };
  return {std::string(options.name.view()), prepare, run, count_wrong};
}

bool compare(communicator& comm, std::span<std::byte> memory, const char* place) {
  const int ranks = comm.size();
  const std::vector contenders{
      on<float>(comm, memory, {.name = "float sum"}, ranks),
      on<float>(comm, memory, {.name = "float average", .op = hvcore::reduce_op::average}, 1),
      on<float>(comm, memory, {.name = "float scaled", .prescale = 0.5, .postscale = 4}, 2 * ranks),
      on<hvcore::float16>(comm, memory, {.name = "float16 sum"}, ranks),
      on<hvcore::bfloat16>(comm, memory, {.name = "bfloat16 sum"}, ranks)};
  const std::vector results = benchmark::race(contenders, 9, benchmark::calls_for(memory.size()));
  for (std::size_t i = 0; i < results.size() && comm.rank() == 0; ++i) {
    std::printf("  %10zu %-14s %-14s %11.2f %7lu %7.0f%%\n", memory.size(), place,
                contenders[i].name.c_str(), results[i].median * 1e6, results[i].wrong,
                100 * results.front().median / results[i].median);
  }
  return benchmark::all_right(results);
}

}  // namespace

int main() {
  return benchmark::run_main([] {
    communicator comm;
    if (comm.rank() == 0) {
      std::printf("# %10s %-14s %-14s %11s %7s %8s\n", "size(B)", "memory", "work", "time(us)",
                  "#wrong", "speed");
    }
    bool all_right = true;
    for (const std::size_t bytes : {16 << 10, 256 << 10, 4 << 20, 64 << 20}) {
      std::vector<std::byte> own(bytes);
      const hvcore::fusion_buffer buffer = comm.make_fusion_buffer(bytes);
      all_right &= compare(comm, own, "private");
      all_right &= compare(comm, {buffer.data(), bytes}, "fusion_buffer");
    }
    return all_right;
  });
}
