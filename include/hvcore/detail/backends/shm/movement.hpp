// The shared-memory collectives that move bytes without arithmetic. Each byte is copied twice: into
// a slot and out of it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include <hvcore/detail/backends/shm/pipeline.hpp>
#include <hvcore/detail/kernels/cpu/line_copy.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail::shm {

/// Copies the root's `data` to every rank.
inline void broadcast(pipeline& pipe, mutable_bytes data, int root) {
  // A reader can start only when a whole chunk is ready. Even a short message is therefore cut into
  // several chunks, so that reading overlaps with writing.
  constexpr std::size_t least_step = 8192;
  const std::size_t step =
      std::min(pipe.piece_size(), round_up(divide_up(data.size(), 8) + 1, least_step));
  const auto fill = [&](std::size_t chunk) {
    if (pipe.rank() == root) {
      const const_bytes part = window(data, chunk * step, step);
      copy_lines(pipe.piece(chunk, root, root), part.data(), part.size());
    }
  };
  const auto consume = [&](std::size_t chunk) {
    const mutable_bytes part = window(data, chunk * step, step);
    const bool is_only_reader = pipe.size() == 2;
    if (pipe.rank() != root && is_only_reader) {
      read_and_replace(pipe.piece(chunk, root, root), part, {});
    } else if (pipe.rank() != root) {
      copy_lines(part.data(), pipe.piece(chunk, root, root), part.size());
    }
  };
  pipe.run(divide_up(data.size(), step), fill, consume);
}

/// Sends `sends[r]` to each rank r, and fills `receives[r]` from it.
///
/// Every piece of a slot carries data in both directions. Each message is cut into parts. The owner
/// of the slot writes an even-numbered part to the piece, and the reader replaces it with an
/// odd-numbered part of its own message to the owner. A cache line thus carries data each time that
/// it moves between cores.
inline void alltoall(pipeline& pipe, std::span<const const_bytes> sends,
                     std::span<const mutable_bytes> receives, std::size_t largest) {
  const std::size_t step = std::min(pipe.piece_size(), round_up(largest / 2 + 1, cache_line));
  // A larger output would not stay in the caches, so it is written past them.
  constexpr std::size_t most_cached = 8 << 20;
  const reuse when = largest * receives.size() > most_cached ? reuse::never : reuse::soon;
  const auto sent = [&](int peer, std::size_t part) {
    return window(sends[static_cast<std::size_t>(peer)], part * step, step);
  };
  const auto received = [&](int peer, std::size_t part) {
    return window(receives[static_cast<std::size_t>(peer)], part * step, step);
  };
  const auto fill = [&](std::size_t chunk) {
    pipe.for_each_peer([&](int peer) {
      const const_bytes part = sent(peer, 2 * chunk);
      copy_lines(pipe.piece(chunk, pipe.rank(), peer), part.data(), part.size());
    });
  };
  const auto consume = [&](std::size_t chunk) {
    pipe.for_each_peer([&](int peer) {
      read_and_replace(pipe.piece(chunk, peer, pipe.rank()), received(peer, 2 * chunk),
                       sent(peer, 2 * chunk + 1), when);
    });
    // The rank's own block is copied chunk by chunk too. In an allgather, these are the bytes that
    // it has just sent, so they are still in the cache.
    for (const std::size_t part : {2 * chunk, 2 * chunk + 1}) {
      const mutable_bytes own = received(pipe.rank(), part);
      copy_lines(own.data(), sent(pipe.rank(), part).data(), own.size(), when);
    }
  };
  const auto collect = [&](std::size_t chunk) {
    pipe.for_each_peer([&](int peer) {
      const mutable_bytes part = received(peer, 2 * chunk + 1);
      copy_lines(part.data(), pipe.piece(chunk, pipe.rank(), peer), part.size(), when);
    });
  };
  pipe.run(divide_up(largest, 2 * step), fill, consume, collect);
}

}  // namespace hvcore::detail::shm
