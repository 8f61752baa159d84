// Divides each alltoall between the direct connections and a library's data plane.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/network/direct_data_plane.hpp>

namespace hvcore::detail::network {

/// Routes each transfer between two ranks by its length, on which both ends agree.
class routing_data_plane final : public data_plane {
 public:
  routing_data_plane(direct_connections& streams, std::unique_ptr<data_plane> library,
                     std::size_t largest_direct)
      : streams_(streams),
        direct_(streams),
        library_(std::move(library)),
        largest_direct_(largest_direct) {}

  void start(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives) override {
    for (const bool is_direct : {false, true}) {
      select(sends, is_direct, sends_);
      select(receives, is_direct, receives_);
      (is_direct ? direct_ : *library_).start(sends_, receives_);
    }
  }

  bool try_finish_oldest() override {
    if (is_direct_done_) {
      direct_.progress();  // Another rank may be waiting for a later alltoall.
    } else {
      is_direct_done_ = direct_.try_finish_oldest();
    }
    is_library_done_ = is_library_done_ || library_->try_finish_oldest();
    if (!is_direct_done_ || !is_library_done_) {
      return false;
    }
    is_direct_done_ = false;
    is_library_done_ = false;
    return true;
  }

  [[nodiscard]] bool works_in_background() override { return library_->works_in_background(); }

  seconds prepare_to_sleep(std::vector<pollfd>& descriptors) override {
    return std::min(direct_.prepare_to_sleep(descriptors), library_->prepare_to_sleep(descriptors));
  }

  [[nodiscard]] std::vector<int> awaited() override {
    return is_direct_done_ ? library_->awaited() : direct_.awaited();
  }

  [[nodiscard]] std::optional<connection_error> first_error() override {
    const std::optional<connection_error> found = direct_.first_error();
    return found ? found : library_->first_error();
  }

 private:
  /// Copies `all` to `selected`, but empties the entries that take the other route.
  template <class Bytes>
  void select(std::span<const Bytes> all, bool is_direct, std::vector<Bytes>& selected) {
    selected.assign(all.begin(), all.end());
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      const bool is_small = all[rank].size() <= largest_direct_;
      if (is_direct != (is_small && streams_.has(static_cast<int>(rank)))) {
        selected[rank] = {};
      }
    }
  }

  direct_connections& streams_;
  direct_data_plane direct_;
  std::unique_ptr<data_plane> library_;
  std::size_t largest_direct_;
  bool is_direct_done_ = false;  // These two refer to the oldest alltoall.
  bool is_library_done_ = false;
  std::vector<const_bytes> sends_;  // These two are kept for their capacity.
  std::vector<mutable_bytes> receives_;
};

}  // namespace hvcore::detail::network
