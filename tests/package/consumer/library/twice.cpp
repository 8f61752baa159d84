// This file sees nothing of hvcore but <hvcore/fwd.hpp>.

#include "library.hpp"

int twice_the_sum_of_ranks(world& comm) {
  return 2 * sum_of_ranks(comm);
}
