#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <hvcore/error.hpp>
#include <hvcore/shape.hpp>

namespace hvcore {
namespace detail {

/// A seeded order of 0 to `size` that takes no memory. Saved positions depend on it, so it must
/// never change, which rules out the standard library's shuffle.
class permutation {
 public:
  permutation(std::uint64_t size, std::uint64_t seed, std::uint64_t epoch)
      : size_(size),
        half_(std::max(static_cast<int>(std::bit_width(size - 1) + 1) / 2, 2)),
        key_(mix(mix(seed) + epoch)) {}

  /// A Feistel network permutes a power of four; whatever falls outside goes round again.
  std::uint64_t operator()(std::uint64_t place) const {
    const std::uint64_t mask = (std::uint64_t{1} << half_) - 1;
    do {
      std::uint64_t left = place >> half_;
      std::uint64_t right = place & mask;
      for (std::uint64_t round = 0; round < 8; ++round) {
        left = std::exchange(right, left ^ (mix(key_ ^ (round << 32 | right)) & mask));
      }
      place = left << half_ | right;
    } while (place >= size_);
    return place;
  }

 private:
  /// One step of SplitMix64.
  static std::uint64_t mix(std::uint64_t bits) {
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  std::uint64_t size_;
  int half_;
  std::uint64_t key_;
};

}  // namespace detail

struct sampler_options {
  std::size_t samples = 0;
  std::size_t batch_size = 0;  ///< Over all ranks.
  std::uint64_t seed = 0;
  bool shuffle = true;
  bool drop_last = false;  ///< Whether to leave out a last batch that is short.
};

/// All there is to save. It holds for any number of ranks and any batch size.
struct sampler_position {
  std::uint64_t epoch = 0;
  std::uint64_t sample = 0;  ///< How many of that epoch have been handed out, to all ranks.
};

struct batch_share {
  std::vector<std::int64_t>
      indices;                 ///< None, if the batch has fewer samples than there are ranks.
  std::size_t batch_size = 0;  ///< Over all ranks.

  /// Multiply this rank's mean loss by it, and the average gradient is that of the whole batch. It
  /// is 1 if the batch divides evenly.
  double weight = 1;
};

/// Deals out batches. Each epoch has every sample once, in an order that depends only on the seed,
/// and all ranks get the same number of batches. It involves no other rank.
class sampler {
 public:
  explicit sampler(const sampler_options& options) : options_(options) {
    if (options.batch_size == 0 || options.samples < (options.drop_last ? options.batch_size : 1)) {
      detail::raise<usage_error>({"a sampler of ", options.samples,
                                  " samples with a batch_size of ", options.batch_size,
                                  " would have no batch"});
    }
  }

  /// Track it in an elastic_state, or assign to it, to resume.
  [[nodiscard]] sampler_position& position() { return position_; }
  [[nodiscard]] const sampler_position& position() const { return position_; }

  [[nodiscard]] std::size_t batches_per_epoch() const {
    const bool has_short = !options_.drop_last && options_.samples % options_.batch_size != 0;
    return options_.samples / options_.batch_size + (has_short ? 1 : 0);
  }

  /// A rank's share of the next batch. At the end of an epoch: nothing, and the next epoch begins.
  std::optional<batch_share> next(int rank, int size) {
    check(rank, size);
    const std::size_t count =
        std::min<std::size_t>(options_.batch_size, options_.samples - position_.sample);
    if (count < (options_.drop_last ? options_.batch_size : 1)) {
      position_ = sampler_position{position_.epoch + 1, 0};
      return std::nullopt;
    }
    const row_range own = shard_rows(count, rank, size);
    const detail::permutation shuffled(options_.samples, options_.seed, position_.epoch);
    batch_share share{std::vector<std::int64_t>(own.count), count,
                      static_cast<double>(own.count) * size / static_cast<double>(count)};
    for (std::uint64_t place = position_.sample + own.first; std::int64_t& index : share.indices) {
      index = static_cast<std::int64_t>(options_.shuffle ? shuffled(place) : place);
      ++place;
    }
    position_.sample += count;
    return share;
  }

  template <class Communicator>
  std::optional<batch_share> next(const Communicator& comm) {
    return next(comm.rank(), comm.size());
  }

 private:
  void check(int rank, int size) const {
    if (rank < 0 || rank >= size) {
      detail::raise<usage_error>({"rank ", rank, " is not in a group of ", size});
    }
    if (position_.sample > options_.samples) {
      detail::raise<usage_error>({"the sampler's position is at sample ", position_.sample,
                                  ", but it has ", options_.samples});
    }
  }

  sampler_options options_;
  sampler_position position_;
};

}  // namespace hvcore
