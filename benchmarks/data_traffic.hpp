// Counts what one rank sends in a data collective between hosts. The rank runs the real algorithm
// on a network that delivers nothing, which works because no algorithm's steps depend on the data.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hvcore/detail/backends/hierarchical/flat_ops.hpp>

namespace benchmark {

struct traffic {
  std::size_t messages = 0;
  std::size_t bytes = 0;
  std::size_t peers = 0;  ///< The ranks that it sends to or receives from.
};

class counting_links final : public hvcore::detail::collective_ops {
 public:
  counting_links(int rank, int size) : collective_ops({rank, size}), is_peer_(ranks()) {}

  void alltoall(std::span<const hvcore::const_bytes> sends,
                std::span<const hvcore::mutable_bytes> receives, std::size_t /*largest*/) override {
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      if (rank != self() && (!sends[rank].empty() || !receives[rank].empty())) {
        counted_.messages += sends[rank].empty() ? 0 : 1;
        counted_.bytes += sends[rank].size();
        counted_.peers += is_peer_[rank] ? 0 : 1;
        is_peer_[rank] = true;
      }
    }
  }

  void broadcast(hvcore::mutable_bytes data, int root) override {
    broadcast_by_alltoall(data, root);
  }

  void allgather(hvcore::const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    allgather_by_alltoall(input, output, offsets);
  }

  [[nodiscard]] const traffic& counted() const { return counted_; }

 private:
  std::vector<bool> is_peer_;
  traffic counted_;
};

enum class data_collective : std::uint8_t { allreduce, broadcast, allgather, alltoall };

/// Runs a collective whose result is `data`, as one rank of `size`.
inline traffic traffic_of(data_collective kind, hvcore::mutable_bytes data, int rank, int size) {
  namespace detail = hvcore::detail;
  counting_links links(rank, size);
  detail::hierarchical::flat_ops ops(links, {}, hvcore::backend_properties{}.message_size);
  if (kind == data_collective::allreduce) {
    const hvcore::segment floats{data.data(), data.data(), data.size() / sizeof(float)};
    ops.allreduce({hvcore::element_of<float>, {}, detail::kernels_for<float>()->reduce},
                  {&floats, 1});
  } else if (kind == data_collective::broadcast) {
    ops.broadcast(data, 0);
  } else if (kind == data_collective::alltoall) {
    const hvcore::mutable_bytes block = data.first(data.size() / links.ranks());
    ops.alltoall(std::vector<hvcore::const_bytes>(links.ranks(), block),
                 std::vector<hvcore::mutable_bytes>(links.ranks(), block), block.size());
  } else {
    std::vector<std::size_t> offsets(links.ranks() + 1);
    for (std::size_t index = 0; index < offsets.size(); ++index) {
      offsets[index] = index * data.size() / links.ranks();
    }
    const std::size_t own = links.self();
    ops.allgather(data.subspan(offsets[own], offsets[own + 1] - offsets[own]), data.data(),
                  offsets);
  }
  return links.counted();
}

/// Returns the most of each count among the ranks whose roles differ: the first two, the last two,
/// and the one in the middle.
inline traffic busiest_traffic(data_collective kind, hvcore::mutable_bytes data, int size) {
  traffic most;
  for (const int rank : {0, 1, size / 2, size - 2, size - 1}) {
    const traffic own = traffic_of(kind, data, rank, size);
    most = {std::max(most.messages, own.messages), std::max(most.bytes, own.bytes),
            std::max(most.peers, own.peers)};
  }
  return most;
}

}  // namespace benchmark
