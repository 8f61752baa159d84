// The collectives that only move bytes: one copy into a slot and one out of it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include <hvcore/backends/shm/pipeline.hpp>
#include <hvcore/support/bytes.hpp>

namespace hvcore::detail::shm {

/// Copies the part of `data` that belongs to a chunk into a piece.
inline void put_chunk(const pipeline& line, std::size_t chunk, const_bytes data, std::byte* piece) {
  const const_bytes part = window(data, chunk * line.piece_size(), line.piece_size());
  copy_bytes(piece, part.data(), part.size());
}

inline void get_chunk(const pipeline& line, std::size_t chunk, const std::byte* piece,
                      mutable_bytes data) {
  const mutable_bytes part = window(data, chunk * line.piece_size(), line.piece_size());
  copy_bytes(part.data(), piece, part.size());
}

inline void broadcast(pipeline& line, mutable_bytes data, int root) {
  const auto fill = [&](std::size_t chunk) {
    if (line.rank() == root) {
      put_chunk(line, chunk, data, line.piece(chunk, root, root));
    }
  };
  const auto consume = [&](std::size_t chunk) {
    if (line.rank() != root) {
      get_chunk(line, chunk, line.piece(chunk, root, root), data);
    }
  };
  line.run(divide_up(data.size(), line.piece_size()), fill, consume);
}

inline void allgather(pipeline& line, const_bytes input, std::byte* output,
                      std::span<const std::size_t> offsets) {
  const auto block_of = [&](int rank) {
    const auto index = static_cast<std::size_t>(rank);
    return mutable_bytes(output + offsets[index], output + offsets[index + 1]);
  };
  std::size_t largest = 0;
  for (int rank = 0; rank < line.size(); ++rank) {
    largest = std::max(largest, block_of(rank).size());
  }
  const int self = line.rank();
  const auto fill = [&](std::size_t chunk) {
    put_chunk(line, chunk, input, line.piece(chunk, self, self));
  };
  const auto consume = [&](std::size_t chunk) {
    const const_bytes own = window(input, chunk * line.piece_size(), line.piece_size());
    get_chunk(line, chunk, own.data(), block_of(self));
    line.for_each_peer(
        [&](int peer) { get_chunk(line, chunk, line.piece(chunk, peer, peer), block_of(peer)); });
  };
  line.run(divide_up(largest, line.piece_size()), fill, consume);
}

/// The fill step of a transfer that has something different for each rank.
inline void put_for_each_peer(const pipeline& line, std::size_t chunk,
                              std::span<const const_bytes> sends) {
  line.for_each_peer([&](int peer) {
    put_chunk(line, chunk, sends[static_cast<std::size_t>(peer)],
              line.piece(chunk, line.rank(), peer));
  });
}

inline void alltoall(pipeline& line, std::span<const const_bytes> sends,
                     std::span<const mutable_bytes> receives, std::size_t largest) {
  const auto fill = [&](std::size_t chunk) { put_for_each_peer(line, chunk, sends); };
  const auto consume = [&](std::size_t chunk) {
    line.for_each_peer([&](int peer) {
      get_chunk(line, chunk, line.piece(chunk, peer, line.rank()),
                receives[static_cast<std::size_t>(peer)]);
    });
  };
  line.run(divide_up(largest, line.piece_size()), fill, consume);
}

}  // namespace hvcore::detail::shm
