// The library's interface. It needs only forward declarations of hvcore's types.
#pragma once

#include <hvcore/fwd.hpp>

using world = hvcore::communicator<hvcore::shm_backend>;

/// Returns the sum of all ranks' numbers.
int sum_of_ranks(world& comm);

/// Returns twice that.
[[gnu::visibility("default")]] int twice_the_sum_of_ranks(world& comm);
