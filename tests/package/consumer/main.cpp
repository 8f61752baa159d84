#include "second.hpp"

int main() {
  hvcore::spawn(3, [](auto& comm) { return sum_of_ranks(comm) == 3 ? 0 : 1; });
#if defined(HVCORE_WITH_GLOO)
  gloo::transport::tcp::CreateDevice("127.0.0.1");  // Needs the library.
#endif
#if defined(HVCORE_WITH_MPI)
  int initialized = 1;
  MPI_Initialized(&initialized);  // Needs the library, but no launcher.
  return initialized;
#endif
}
