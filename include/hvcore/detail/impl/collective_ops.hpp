// Defines what <hvcore/detail/transport/collective_ops.hpp> declares: the collectives that are
// built from others.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/transport/collective_ops.hpp>
#include <hvcore/detail/transport/scatter_allgather_broadcast.hpp>

namespace hvcore::detail {

[[gnu::cold]] HVCORE_INLINE void collective_ops::allgather_evenly(const_bytes own, std::byte* all) {
  std::vector<std::size_t> offsets(ranks() + 1);
  for (std::size_t rank = 0; rank <= ranks(); ++rank) {
    offsets[rank] = rank * own.size();
  }
  allgather(own, all, offsets);
}

[[gnu::noinline]] HVCORE_INLINE void collective_ops::make_lists() {
  if (sends_.size() != ranks()) {
    std::vector<const_bytes>(ranks()).swap(sends_);
    std::vector<mutable_bytes>(ranks()).swap(receives_);
  }
}

[[gnu::noinline]] HVCORE_INLINE void collective_ops::broadcast_by_alltoall(mutable_bytes data,
                                                                           int root) {
  const auto run_alltoall = [&](auto send_to, auto receive_from, std::size_t largest) {
    make_lists();
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      sends_[rank] = send_to(rank);
      receives_[rank] = receive_from(rank);
    }
    alltoall(sends_, receives_, largest);
  };
  scatter_allgather_broadcast(data, {ranks(), self(), static_cast<std::size_t>(root), data.size()},
                              run_alltoall);
}

[[gnu::noinline]] HVCORE_INLINE void collective_ops::allgather_by_alltoall(
    const_bytes input, std::byte* output, std::span<const std::size_t> offsets) {
  make_lists();
  for (std::size_t rank = 0; rank < ranks(); ++rank) {
    sends_[rank] = input;
    receives_[rank] = {output + offsets[rank], offsets[rank + 1] - offsets[rank]};
  }
  alltoall(sends_, receives_, largest_block(offsets));
}

}  // namespace hvcore::detail
