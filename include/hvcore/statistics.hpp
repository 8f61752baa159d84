#pragma once

#include <cstdint>
#include <vector>

#include <hvcore/config.hpp>

namespace hvcore {

/// What one rank's communicator has done since it was made.
struct statistics {
  std::uint64_t calls = 0;           ///< Calls that were matched, whatever their outcome.
  std::uint64_t tensors = 0;         ///< Tensors of this rank that were carried.
  std::uint64_t bytes = 0;           ///< Their size as inputs, before any compression.
  std::uint64_t batches = 0;         ///< Batches in which they were carried.
  std::uint64_t fused_tensors = 0;   ///< Tensors that shared their batch with others.
  std::uint64_t mapped_tensors = 0;  ///< Tensors reduced where they lay in a fusion buffer.
  std::uint64_t rounds = 0;          ///< Control exchanges.
  std::uint64_t control_bytes = 0;   ///< Bytes this rank put into them, small payloads aside.
  std::uint64_t cache_hits = 0;      ///< Named calls that were negotiated as one bit.
  std::uint64_t cache_misses = 0;    ///< Named calls that were negotiated by digest.

  /// For each rank, how long this rank's calls were held up by it. The largest is the straggler.
  std::vector<seconds> waited_for{};
};

}  // namespace hvcore
