#undef NDEBUG  // The snippets state their results with assert.

#include <algorithm>
#include <cassert>
#include <cstdio>
#include <thread>
#include <vector>

#include <hvcore/elastic.hpp>
#include <hvcore/training.hpp>

int main() {
  using namespace hvcore;
  const std::vector<void (*)(communicator<shm_backend>&)> snippets{
#include <snippets.inc>
  };
  assert(!snippets.empty());
  for (const auto snippet : snippets) {
    spawn(3, snippet);
  }
}
