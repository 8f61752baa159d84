// Divides a data set into batches, and each batch into the ranks' shares. The order of the samples
// does not depend on the number of ranks, so a job can resume at another size.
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

/// A seeded permutation of the numbers below `size`, which is computed on demand and needs no
/// table. Saved positions depend on it, so it must be the same in every release. That rules out the
/// standard library's shuffle, which differs between implementations.
class permutation {
 public:
  permutation(std::uint64_t size, std::uint64_t seed, std::uint64_t epoch)
      : size_(size),
        half_(std::max(static_cast<int>(std::bit_width(size - 1) + 1) / 2, 2)),
        key_(mix(mix(seed) + epoch)) {}

  /// Returns the number at position `place`. A Feistel network permutes a range whose size is a
  /// power of four. It is applied again until the result is below `size` (cycle walking).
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
  /// Hashes 64 bits with one step of the SplitMix64 generator.
  static std::uint64_t mix(std::uint64_t bits) {
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  std::uint64_t size_;
  int half_;  // The number of bits in each half of the Feistel network.
  std::uint64_t key_;
};

}  // namespace detail

/// The options of a sampler. They must be equal on all ranks, which nothing checks.
struct sampler_options {
  /// The number of samples in the data set.
  std::size_t samples = 0;

  /// The number of samples in a batch, counted over all ranks.
  std::size_t batch_size = 0;

  /// The seed from which the order of every epoch is derived.
  std::uint64_t seed = 0;

  /// Whether each epoch has its own random order. Otherwise the indices are ascending.
  bool shuffle = true;

  /// Whether an epoch's last batch is left out if it has fewer than `batch_size` samples.
  bool drop_last = false;
};

/// The whole state of a sampler. It stays valid if the number of ranks or the batch size changes.
struct sampler_position {
  /// The current epoch. The first is epoch 0.
  std::uint64_t epoch = 0;

  /// The number of samples of that epoch that have been handed out, to all ranks together.
  std::uint64_t sample = 0;
};

/// One rank's part of a batch.
struct batch_share {
  /// The indices of this rank's samples. There may be none if the batch has fewer samples than
  /// there are ranks, and the rank must then still take part in the step.
  std::vector<std::int64_t> indices;

  /// The number of samples in the whole batch, over all ranks.
  std::size_t batch_size = 0;

  /// If every rank multiplies its mean loss by its weight, the average of the ranks' gradients is
  /// the gradient of the whole batch. The weight is 1 if the batch divides evenly.
  double weight = 1;
};

/// Hands out a rank's share of each batch, without communicating. Each epoch has every sample once,
/// in an order that depends only on the seed and the epoch. All ranks get the same number of
/// batches.
class sampler {
 public:
  /// Throws usage_error if an epoch would have no batch.
  explicit sampler(const sampler_options& options) : options_(options) {
    if (options.batch_size == 0 || options.samples < (options.drop_last ? options.batch_size : 1)) {
      detail::raise<usage_error>({"a sampler of ", options.samples,
                                  " samples with a batch_size of ", options.batch_size,
                                  " would have no batch"});
    }
  }

  /// Returns the position of the next batch. To resume, assign to it or track it in an
  /// elastic_state.
  [[nodiscard]] sampler_position& position() { return position_; }
  [[nodiscard]] const sampler_position& position() const { return position_; }

  /// Returns the number of batches in a whole epoch.
  [[nodiscard]] std::size_t batches_per_epoch() const {
    const bool has_short = !options_.drop_last && options_.samples % options_.batch_size != 0;
    return options_.samples / options_.batch_size + (has_short ? 1 : 0);
  }

  /// Returns the share of rank `rank`, out of `size` ranks, in the next batch. At the end of an
  /// epoch it returns nothing, and the following call starts the next epoch. Throws usage_error if
  /// the rank or the position is out of range.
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

  /// Calls next() with the rank and size of a communicator.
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
