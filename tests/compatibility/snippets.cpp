// Runs the frozen snippets that are the body of a function, as the release's docs describe: on
// three ranks, with `using namespace hvcore` and a communicator `comm`.

#undef NDEBUG  // The snippets state their results with assert.

#include <algorithm>
#include <cassert>
#include <cstdio>
#include <thread>
#include <vector>

#include <hvcore/elastic.hpp>
#include <hvcore/training.hpp>

#include "member_types.hpp"

int main(int /*argc*/, char** /*argv*/) {
  using namespace hvcore;
  const std::vector<void (*)(communicator<shm_backend>&)> snippets{
#include <snippets.inc>
  };
  assert(snippets.size() == 20);
  for (const auto snippet : snippets) {
    spawn(3, snippet);
  }
  return 0;
}
