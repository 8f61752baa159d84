#include "every_header.hpp"
#include "library.hpp"

int sum_of_ranks(world& comm) {
  int value = comm.rank();
  comm.allreduce(hvcore::tensor_view(&value, {}));

#if defined(IS_SHARED)
  // A shared library with hidden symbols has a copy of hvcore of its own. That copy must still find
  // the ranks that the program's copy has started, and not run alone.
  if (world().size() != comm.size()) {
    return -1;
  }
#endif
  return value;
}
