// Treats the segments of a fused reduction as one array. A reducer cuts that array into chunks and
// shares without regard to where tensors end, and finds the memory of each range here.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/backend.hpp>

namespace hvcore::detail {

/// The part of a range that lies in one segment. All numbers count elements.
struct segment_run {
  const segment& from;
  std::size_t offset;    ///< Where the run starts in its segment.
  std::size_t position;  ///< Where the run starts in the range.
  std::size_t count;
  /// How much of the range comes after the run. Unless this is zero, next_segment() exists.
  std::size_t remaining;

  /// Lets a visitor prefetch the segment that it will be given next.
  [[nodiscard]] const segment& next_segment() const { return *(&from + 1); }
};

/// Maps ranges of the concatenated segments to runs. It keeps its memory from one reduction to the
/// next, so a steady state allocates nothing.
class segment_walker {
 public:
  /// Starts on a new list, which must stay valid for as long as it is walked.
  void assign(std::span<const segment> segments) {
    segments_ = segments;
    ends_.clear();
    std::size_t total = 0;
    for (const segment& each : segments) {
      total += each.count;
      ends_.push_back(total);
    }
    size_ = total;
  }

  /// Returns the number of elements in all segments together.
  [[nodiscard]] std::size_t size() const { return size_; }

  /// Calls `visit(const segment_run&)`, in order, for the runs of the `count` elements that start
  /// at `first`. The range may reach past the last element. An empty segment inside the range gives
  /// an empty run.
  template <class Visit>
  void for_each_run(std::size_t first, std::size_t count, const Visit& visit) const {
    const std::size_t end = std::min(first + count, size_);
    auto index = static_cast<std::size_t>(std::upper_bound(ends_.begin(), ends_.end(), first) -
                                          ends_.begin());
    for (std::size_t at = first; at < end; ++index) {
      const segment& from = segments_[index];
      const std::size_t stop = std::min(end, ends_[index]);
      visit(segment_run{from, at - (ends_[index] - from.count), at - first, stop - at, end - stop});
      at = stop;
    }
  }

 private:
  std::span<const segment> segments_;
  std::vector<std::size_t> ends_;  // Where each segment ends in the concatenation.
  std::size_t size_ = 0;
};

}  // namespace hvcore::detail
