#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/backends/gpu/device_link.hpp>
#include <hvcore/backends/gpu/ipc_region.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// The shared-memory backend for GPUs: ranks map each other's memory, and each reduces an equal
/// share of the elements in rank order. Fusion buffers are reduced where they lie. Anything else
/// goes through two slots, which take turns.
///
/// Ranks may share a GPU and take turns on it, so no kernel waits for another rank. Streams do.
class ipc_link final : public device_link {
 public:
  /// Zeroed host memory that the ranks share. Collective.
  using flag_source = std::function<shared_block()>;

  template <allocating_backend Host>
  static std::unique_ptr<ipc_link> connect(Host& host, const link_context& context) {
    return std::make_unique<ipc_link>(context, [&host] { return host.allocate(sizeof(int)); });
  }

  ipc_link(const link_context& context, flag_source flags)
      : device_link(context),
        flags_(std::move(flags)),
        piece_size_(round_up(group().chunk_size((std::size_t{16} << 20) / ranks()), cache_line)),
        slot_size_(piece_size_ * ranks()),
        signals_(ranks()),
        signal_offsets_(ranks() + 1) {
    if (ranks() > place_list::capacity) {
      raise<usage_error>(
          {"cuda_ipc_backend has at most ", place_list::capacity, " ranks, not ", ranks()});
    }
    region_ = ipc_region::open(context, flags_(), 2 * slot_size_, 2);
    slots_ = {ranks(),
              [&](std::size_t rank) { return region_->part(rank) - region_->part(self()); }};
    std::iota(signal_offsets_.begin(), signal_offsets_.end(), 0);
  }

  shared_block allocate(std::size_t size) override {
    const std::shared_ptr<ipc_region> region = ipc_region::open(context(), flags_(), size, 0);
    shared_block block{.memory = {region, region->part(self())}};
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      block.peer_offsets.push_back(region->part(rank) - region->part(self()));
    }
    return block;
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
    copy_own(sends, receives);
    for (std::size_t first = 0; first < largest; first += piece_size_) {
      offer_pieces(sends, first, false);
      copy_for_each_peer([&](std::size_t peer) {
        const mutable_bytes part = window(receives[peer], first, piece_size_);
        return run{slot(peer) + self() * piece_size_, part.data(), part.size()};
      });
    }
    fence();
  }

  void broadcast(mutable_bytes data, int root) override {
    const auto owner = static_cast<std::size_t>(root);
    publish(owner == self() ? data : mutable_bytes(), data.size(),
            [&](std::size_t peer) { return peer == owner ? data : mutable_bytes(); });
  }

  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    copy_async(output + offsets[self()], input.data(), input.size(), stream());
    publish(input, largest_block(offsets), [&](std::size_t peer) {
      return mutable_bytes(output + offsets[peer], output + offsets[peer + 1]);
    });
  }

  [[nodiscard]] bool reduces_segments() const override { return true; }

  void allreduce(const reduction& how, std::span<const segment> segments) override {
    std::size_t total = 0;
    for (const segment& each : segments) {
      total += each.count;
    }
    if (segments.front().peer_offsets != nullptr) {
      return reduce_mapped(how, segments, total);
    }
    const std::size_t step = slot_size_ / how.element.size;
    for (std::size_t first = 0; first < total; first += step) {
      reduce_in_slots(how, segments, {first, std::min(step, total - first)});
    }
  }

  void reducescatter(const reduction& how, std::span<const const_bytes> shards,
                     std::byte* output) override {
    const std::size_t largest = std::ranges::max(shards, {}, &const_bytes::size).size();
    for (std::size_t first = 0; first < largest; first += piece_size_) {
      offer_pieces(shards, first, true);
      if (const std::size_t size = window(shards[self()], first, piece_size_).size(); size != 0) {
        const run own{slot(self()) + self() * piece_size_, output + first, size / how.element.size};
        launch_reduce(how, slots_, {}, own, stream());
      }
    }
    fence();
  }

  void close(bool /*drained*/) noexcept override { region_.reset(); }

 private:
  struct element_range {
    std::size_t first;
    std::size_t count;
  };

  /// Work queued after this runs behind what every rank has queued before it. Each collective ends
  /// with one, so a rank whose call has finished is no longer needed and may exit.
  ///
  /// A wait takes the event's latest record, so the host meets between the two. Events alternate:
  /// a rank records one again only after the next meeting, when all have placed their waits.
  void fence() {
    const std::size_t index = fences_++ % 2;
    record(region_->event(index, self()), stream());
    group().link().allgather({&signals_[self()], 1}, signals_.data(), signal_offsets_);
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      if (rank != self()) {
        wait_for(region_->event(index, rank), stream());
      }
    }
  }

  /// The other slot is free: the fence after it was last filled came behind all reads of this one.
  void switch_slots() { slot_offset_ = slot_size_ - slot_offset_; }

  [[nodiscard]] std::byte* slot(std::size_t rank) const {
    return region_->part(rank) + slot_offset_;
  }

  template <class RunFor>
  void copy_for_each_peer(RunFor run_for, bool self_too = false) {
    copy_batch copies(stream());
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      if (rank != self() || self_too) {
        copies.add(run_for(rank));
      }
    }
    copies.flush();
  }

  /// Puts a piece of each rank's part where that rank can read it.
  void offer_pieces(std::span<const const_bytes> parts, std::size_t first, bool self_too) {
    switch_slots();
    const auto run_for = [&](std::size_t rank) {
      const const_bytes piece = window(parts[rank], first, piece_size_);
      return run{piece.data(), slot(self()) + rank * piece_size_, piece.size()};
    };
    copy_for_each_peer(run_for, self_too);
    fence();
  }

  /// Every other rank reads `own`, and this one reads each peer's into `place_of(peer)`.
  template <class PlaceOf>
  void publish(const_bytes own, std::size_t largest, PlaceOf place_of) {
    for (std::size_t first = 0; first < largest; first += slot_size_) {
      switch_slots();
      const const_bytes offered = window(own, first, slot_size_);
      copy_async(slot(self()), offered.data(), offered.size(), stream());
      fence();
      copy_for_each_peer([&](std::size_t peer) {
        const mutable_bytes part = window(place_of(peer), first, slot_size_);
        return run{slot(peer), part.data(), part.size()};
      });
    }
    fence();
  }

  [[nodiscard]] element_range own_share(std::size_t count, std::size_t element_size) const {
    const std::size_t share = round_up(divide_up(count, ranks()), cache_line / element_size);
    const std::size_t first = std::min(self() * share, count);
    return {first, std::min(share, count - first)};
  }

  /// Calls `visit(segment, offset in it, offset in the range, count)`, all in elements, for the
  /// parts of a range of all the segments' elements.
  template <class Visit>
  static void for_each_part(std::span<const segment> segments, element_range range, Visit visit) {
    std::size_t start = 0;
    for (const segment& each : segments) {
      const std::size_t first = std::max(start, range.first);
      const std::size_t end = std::min(start + each.count, range.first + range.count);
      if (first < end) {
        visit(each, first - start, first - range.first, end - first);
      }
      start += each.count;
    }
  }

  void reduce_in_slots(const reduction& how, std::span<const segment> segments,
                       element_range range) {
    const std::size_t size = how.element.size;
    switch_slots();
    std::byte* const own = slot(self());
    copy_batch copies(stream());
    for_each_part(segments, range, [&](const segment& from, auto offset, auto place, auto count) {
      copies.add({from.input + offset * size, own + place * size, count * size});
    });
    copies.flush();
    fence();
    const element_range share = own_share(range.count, size);
    std::byte* const shared = own + share.first * size;
    launch_reduce(how, slots_, slots_, {shared, shared, share.count}, stream());
    fence();
    for_each_part(segments, range, [&](const segment& to, auto offset, auto place, auto count) {
      if (to.output != nullptr) {
        copies.add({own + place * size, to.output + offset * size, count * size});
      }
    });
    copies.flush();
  }

  void reduce_mapped(const reduction& how, std::span<const segment> segments, std::size_t total) {
    const std::size_t size = how.element.size;
    fence();
    std::optional<reduce_batch> batch;
    const std::ptrdiff_t* buffer = nullptr;  // One launch serves one fusion buffer.
    const auto add = [&](const segment& part, auto offset, auto /*place*/, auto count) {
      if (std::exchange(buffer, part.peer_offsets) != part.peer_offsets) {
        if (batch) {
          batch->flush();
        }
        const place_list peers(ranks(), [&](std::size_t rank) { return buffer[rank]; });
        batch.emplace(how, peers, peers, stream());
      }
      batch->add({part.input + offset * size, part.output + offset * size, count});
    };
    for_each_part(segments, own_share(total, size), add);
    if (batch) {
      batch->flush();
    }
    fence();
  }

  flag_source flags_;
  std::size_t piece_size_;  // For one rank.
  std::size_t slot_size_;
  std::shared_ptr<ipc_region> region_;
  place_list slots_;  // From this rank's slot to each rank's.
  std::size_t slot_offset_ = 0;
  std::size_t fences_ = 0;
  std::vector<std::byte> signals_;  // What the host backend carries for a meeting.
  std::vector<std::size_t> signal_offsets_;
};

}  // namespace HVCORE_CUDA_NAMESPACE
