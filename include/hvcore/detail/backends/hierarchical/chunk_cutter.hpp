// Cuts the segments of a fused reduction into the chunks of a pipeline.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hvcore/detail/kernels/cpu/kernel_set.hpp>
#include <hvcore/detail/transport/segment_walker.hpp>

namespace hvcore::detail::hierarchical {

/// Gives each long segment chunks of its own, so that it needs no packing. The short segments share
/// the chunks after those. The cuts depend only on the lengths, and so are the same on all ranks.
class chunk_cutter {
 public:
  /// A range of the elements of segments().
  struct chunk {
    std::size_t first = 0;
    std::size_t count = 0;
  };

  /// As the length of a chunk, this puts all segments into one.
  static constexpr std::size_t no_limit = SIZE_MAX / 2;

  /// A chunk has at most `most` elements, rounded up to whole blocks of compression::int8. If
  /// `pads_floats` is set, every segment starts a block, so that its blocks and their scales do not
  /// depend on what it is fused with.
  void cut(std::span<const segment> segments, std::size_t most, bool pads_floats) {
    const std::size_t least_long = most == no_limit ? no_limit : std::min(most / 4, most_packed);
    const auto is_long = [&](const segment& each) { return each.count >= least_long; };
    most = round_up(most, quantised_block_length);
    ordered_.clear();
    chunks_.clear();
    for (const segment& each : segments) {
      if (is_long(each)) {
        ordered_.push_back(each);
        add_chunks(each.count, most);
      }
    }
    std::size_t shared = 0;
    for (const segment& each : segments) {
      if (!is_long(each)) {
        const std::size_t gap = pads_floats ? round_up(shared, quantised_block_length) - shared : 0;
        if (gap != 0) {
          ordered_.push_back({.input = zeros.data(), .count = gap});
        }
        ordered_.push_back(each);
        shared += gap + each.count;
      }
    }
    add_chunks(shared, most);
    walker_.assign(ordered_);
  }

  [[nodiscard]] const segment_walker& segments() const { return walker_; }
  [[nodiscard]] std::span<const chunk> chunks() const { return chunks_; }

 private:
  /// Packing and unpacking more elements than this takes longer than the messages of a chunk.
  static constexpr std::size_t most_packed = std::size_t{64} << 10;

  static constexpr std::array<std::byte, quantised_block_length * sizeof(float)> zeros{};

  /// Cuts the next `count` elements into chunks of about equal length.
  void add_chunks(std::size_t count, std::size_t most) {
    if (count == 0) {
      return;
    }
    const std::size_t first = chunks_.empty() ? 0 : chunks_.back().first + chunks_.back().count;
    const std::size_t step =
        round_up(divide_up(count, divide_up(count, most)), quantised_block_length);
    for (std::size_t done = 0; done < count; done += step) {
      chunks_.push_back({first + done, std::min(step, count - done)});
    }
  }

  std::vector<segment> ordered_;
  std::vector<chunk> chunks_;
  segment_walker walker_;
};

}  // namespace hvcore::detail::hierarchical
