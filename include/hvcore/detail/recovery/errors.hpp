// The errors that both survivor consensus protocols throw.
#pragma once

#include <hvcore/error.hpp>

namespace hvcore::detail {

[[noreturn, gnu::cold]] inline void raise_lost_in_recovery(int rank) {
  raise_peer_error(rank, {"rank ", rank, " was lost while the survivors were connecting"});
}

[[noreturn, gnu::cold]] inline void raise_left_out(int rank) {
  raise<timeout_error>({"rank ", rank,
                        " was too late, and the other ranks have gone on without it. ",
                        "Their limit is config::start_timeout (HVCORE_START_TIMEOUT)."});
}

}  // namespace hvcore::detail
