// Both translation units include every header, through these two.
#pragma once

#include <hvcore/hvcore.hpp>

#if defined(WITH_MPI)
#include <hvcore/backends/mpi.hpp>
#endif

int sum_of_ranks(hvcore::communicator<hvcore::shm_backend>& comm);
