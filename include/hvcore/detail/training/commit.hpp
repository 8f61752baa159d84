// A commit is a checkpoint of an elastic_state, in the form that is kept in memory, sent between
// ranks and written to disk.
#pragma once

#include <cstdint>
#include <string>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

struct commit {
  /// The number of commits up to and including this one. The job's initial state has number 0.
  std::uint64_t number = 0;

  /// The name and then the value of each tracked entry. Each is preceded by its length in 8 bytes.
  std::string entries;
};

}  // namespace hvcore::detail
