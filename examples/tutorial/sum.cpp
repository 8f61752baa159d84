#include <cstdio>
#include <vector>

#include <hvcore/backends/any.hpp>

int main() {
  // The constructor finds the other ranks of the job and connects to them.
  hvcore::communicator<hvcore::any_backend> comm;

  std::vector<int> values{1, comm.rank()};
  comm.allreduce(hvcore::tensor_view(values), {.name = "values"});

  std::printf("rank %d of %d, local rank %d: the sums are %d and %d\n", comm.rank(), comm.size(),
              comm.local_rank(), values[0], values[1]);
}
