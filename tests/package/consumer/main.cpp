#include "library/every_header.hpp"
#include "library/library.hpp"

#if (defined(EXPECT_mpi) && !defined(HVCORE_WITH_MPI)) ||   \
    (defined(EXPECT_gloo) && !defined(HVCORE_WITH_GLOO)) || \
    (defined(EXPECT_ucx) && !defined(HVCORE_WITH_UCX))
#error "a component has not reached the program"
#endif

#if defined(HVCORE_WITH_GLOO)
#include <gloo/transport/tcp/device.h>
#endif

int main() {
  hvcore::spawn(3, [](world& comm) { return twice_the_sum_of_ranks(comm) == 6 ? 0 : 1; },
                {.ranks = hvcore::rank_kind::thread});

  // The calls below link only if the components' libraries are there. None needs a launcher.
#if defined(HVCORE_SEPARATE_COMPILATION)
  hvcore::communicator<hvcore::any_backend>().barrier();  // It refers to every backend.
#endif
#if defined(HVCORE_WITH_GLOO)
  gloo::transport::tcp::CreateDevice("127.0.0.1");
#endif
#if defined(HVCORE_WITH_MPI)
  int initialized = 1;
  MPI_Initialized(&initialized);
  return initialized;
#endif
}
