// The core and the shared-memory backend. They need a C++20 compiler, Linux and -pthread.
// For MPI, also include <hvcore/backends/mpi.hpp>.
#pragma once

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/spawn.hpp>
#include <hvcore/version.hpp>
