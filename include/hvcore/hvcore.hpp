// Includes the communicator, the shared-memory backend and spawn(). They need a C++20 compiler,
// Linux and -pthread. Each other backend has a header in <hvcore/backends/>.
#pragma once

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/spawn.hpp>
#include <hvcore/version.hpp>
