// Most of the frozen CPU programs, for the header-only mode. With hvcore::compiled each is built
// alone, which also shows that its own includes are enough.
// usage: cpu_programs PROGRAM [ARGUMENT...]

// These come first, so that no header of hvcore's sees the macros below.
#include <hvcore/backends/any.hpp>
#include <hvcore/elastic.hpp>
#include <hvcore/training.hpp>

#include "0.1.0/snippets/backends_01.cpp"
#include "0.1.0/snippets/hosts_01.cpp"
#include "dispatch.hpp"

// This main has no return statement, so under another name it must return void.
#define main()    \
  never_called(); \
  void hello_main()
#include "0.1.0/examples/hello.cpp"
#undef main

#define main commit_main
#include "0.1.0/commit/main.cpp"
#undef main

#define main trainer_main
#include "0.1.0/examples/fashion_mnist/main.cpp"
#undef main

#define main snippets_main
#include "snippets.cpp"
#undef main

#define main mpi_snippet_main
#include "mpi_snippet.cpp"
#undef main

static int run_hello(int /*argc*/, char** /*argv*/) {
  hello_main();
  return 0;
}

int main(int argc, char** argv) {
  return dispatch(argc, argv,
                  {{"hello", run_hello},
                   {"commit", commit_main},
                   {"trainer", trainer_main},
                   {"snippets", snippets_main},
                   {"mpi_snippet", mpi_snippet_main}});
}
