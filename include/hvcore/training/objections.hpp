#pragma once

#include <string>
#include <utility>

#include <hvcore/communicator.hpp>

namespace hvcore::detail {

/// Collective. If any rank's `own` is not empty, all throw the lowest such rank's.
template <class Error, class Backend>
void raise_first_objection(communicator<Backend>& comm, const call_name& name, std::string own) {
  for (const std::string& each : comm.allgather_bytes(std::move(own), {.name = name})) {
    if (!each.empty()) {
      throw Error(each);
    }
  }
}

}  // namespace hvcore::detail
