// This header is private to the framework's libraries, so its users never include hvcore.
#pragma once

#include <hvcore/hvcore.hpp>

#include "mini.hpp"

/// The ranks of a job. libmini_runtime makes the communicator, and libmini_layers uses it.
struct mini::world {
  hvcore::communicator<hvcore::shm_backend>& comm;
};
