// Private to the framework's libraries.
#pragma once

#include <hvcore/hvcore.hpp>

#include "mini.hpp"

/// One library makes the communicator, and the other uses it.
struct mini::world {
  hvcore::communicator<hvcore::shm_backend>& comm;
};
