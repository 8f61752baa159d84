// Prints the name and extents of each of ResNet-50's parameters, for the benchmarks in Python.

#include <cstdio>

#include "models.hpp"

int main() {
  for (const benchmark::parameter& each : benchmark::resnet50()) {
    std::printf("%s", each.name.c_str());
    for (const std::size_t extent : each.extents) {
      std::printf(" %zu", extent);
    }
    std::puts("");
  }
}
