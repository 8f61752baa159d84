#include <cstdio>

#include <hvcore/error.hpp>

#include "mini.hpp"

int main() {
  mini::launch(3, [](mini::world& ranks, int rank) {
    try {
      mini::fit(ranks, 0, rank == 2 ? 5 : 1000);
    } catch (const hvcore::mismatch_error& problem) {
      std::printf("rank %d caught: %s\n", rank, problem.what());
    }
    std::printf("rank %d fitted %.3f\n", rank, mini::fit(ranks, static_cast<float>(rank), 1000));
  });
}
