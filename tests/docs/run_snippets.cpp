// Runs each C++ snippet of the documentation that is a function body, on three ranks.

#undef NDEBUG  // The snippets state their results with assert.

#include <algorithm>
#include <cassert>
#include <cstdio>
#include <thread>
#include <vector>

#include <hvcore/elastic.hpp>
#include <hvcore/training.hpp>

int main() {  // NOLINT(readability-function-cognitive-complexity): it holds every snippet.
  using namespace hvcore;
  const std::vector<void (*)(communicator<shm_backend>&)> snippets{
#include <snippets.inc>
  };
  assert(!snippets.empty());
  for (const auto snippet : snippets) {
    spawn(3, snippet);
  }
}
