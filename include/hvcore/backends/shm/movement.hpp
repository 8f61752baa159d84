// The collectives that only move bytes: one copy into a slot and one out of it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include <hvcore/backends/shm/pipeline.hpp>
#include <hvcore/kernels/line_copy.hpp>
#include <hvcore/support/bytes.hpp>

namespace hvcore::detail::shm {

inline void broadcast(pipeline& line, mutable_bytes data, int root) {
  // Readers can start only on a whole chunk, so cut even a short message into a few.
  constexpr std::size_t least_step = 8192;
  const std::size_t step =
      std::min(line.piece_size(), round_up(divide_up(data.size(), 8) + 1, least_step));
  const auto fill = [&](std::size_t chunk) {
    if (line.rank() == root) {
      const const_bytes part = window(data, chunk * step, step);
      copy_lines(line.piece(chunk, root, root), part.data(), part.size());
    }
  };
  const auto consume = [&](std::size_t chunk) {
    const mutable_bytes part = window(data, chunk * step, step);
    const bool is_only_reader = line.size() == 2;
    if (line.rank() != root && is_only_reader) {
      hand_over(line.piece(chunk, root, root), part, {});
    } else if (line.rank() != root) {
      copy_lines(part.data(), line.piece(chunk, root, root), part.size());
    }
  };
  line.run(divide_up(data.size(), step), fill, consume);
}

/// Every piece carries data both ways: its owner puts in one part of what it sends, and the reader
/// takes that out and leaves one part of its own. Even parts go the first way and odd ones the
/// second, so a cache line never travels empty.
inline void alltoall(pipeline& line, std::span<const const_bytes> sends,
                     std::span<const mutable_bytes> receives, std::size_t largest) {
  const std::size_t step = std::min(line.piece_size(), round_up(largest / 2 + 1, cache_line));
  constexpr std::size_t most_cached = 8 << 20;
  const reuse when = largest * receives.size() > most_cached ? reuse::never : reuse::soon;
  const auto sent = [&](int peer, std::size_t part) {
    return window(sends[static_cast<std::size_t>(peer)], part * step, step);
  };
  const auto received = [&](int peer, std::size_t part) {
    return window(receives[static_cast<std::size_t>(peer)], part * step, step);
  };
  const auto fill = [&](std::size_t chunk) {
    line.for_each_peer([&](int peer) {
      const const_bytes part = sent(peer, 2 * chunk);
      copy_lines(line.piece(chunk, line.rank(), peer), part.data(), part.size());
    });
  };
  const auto consume = [&](std::size_t chunk) {
    line.for_each_peer([&](int peer) {
      hand_over(line.piece(chunk, peer, line.rank()), received(peer, 2 * chunk),
                sent(peer, 2 * chunk + 1), when);
    });
    // In step with the rest, since an allgather has just brought these bytes into the cache.
    for (const std::size_t part : {2 * chunk, 2 * chunk + 1}) {
      const mutable_bytes own = received(line.rank(), part);
      copy_lines(own.data(), sent(line.rank(), part).data(), own.size(), when);
    }
  };
  const auto collect = [&](std::size_t chunk) {
    line.for_each_peer([&](int peer) {
      const mutable_bytes part = received(peer, 2 * chunk + 1);
      copy_lines(part.data(), line.piece(chunk, line.rank(), peer), part.size(), when);
    });
  };
  line.run(divide_up(largest, 2 * step), fill, consume, collect);
}

}  // namespace hvcore::detail::shm
