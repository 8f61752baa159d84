#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/backends/hierarchy/circle.hpp>
#include <hvcore/backends/hierarchy/layout.hpp>
#include <hvcore/backends/hierarchy/stages.hpp>

namespace hvcore::detail::hierarchy {

/// Allreduce in two levels. A chunk is cut into a share for each lane, and a share into a part for
/// each host. Every chunk takes three steps:
///
///   scatter  a host reduces each share on the rank of its lane, which sends the parts off;
///   reduce   that rank reduces its part over the hosts, in their order, and sends it back;
///   gather   the host's ranks give each other their shares.
///
/// Each step runs one chunk behind the one before, so the network is busy while a host works.
class reducer {
 public:
  /// A rank that has a host to itself does not use `local`.
  reducer(data_link& local, data_link& cross, workspace& work, const host_layout& hosts,
          std::size_t chunk_size)
      : local_(local),
        work_(work),
        host_(hosts.host()),
        hosts_(hosts.host_count()),
        self_(hosts.local_rank()),
        lanes_(hosts.lane_count()),
        chunk_size_(chunk_size),
        neighbours_(local, hosts.neighbours().size()),
        lane_(cross, hosts.size(), hosts.lane(self_)),
        shards_(neighbours_.size()),
        offsets_(neighbours_.size() + 1) {}

  void allreduce(const reduction& how, std::span<const segment> segments) {
    const stages plan(how);
    plan_ = &plan;
    narrow_ = how.element.size;
    wide_ = plan.between.element.size;
    std::size_t left = 0;
    for (const segment& each : segments) {
      left += each.count;
    }
    const std::size_t step = std::min(chunk_size_ / wide_, left);
    const std::size_t chunks = divide_up(left, step);
    reserve_slots(step);
    cursor next{segments.data(), 0};
    for (std::size_t turn = 0; turn < chunks + 2; ++turn) {
      if (turn < chunks) {
        scatter(open(slot_of(turn), next, std::min(step, left - turn * step)));
      }
      if (turn >= 1 && turn - 1 < chunks) {
        reduce(slot_of(turn - 1));
      }
      if (turn >= 2) {
        gather(slot_of(turn - 2));
      }
    }
  }

 private:
  struct cursor {
    const segment* in;
    std::size_t offset;  ///< In elements, as all lengths here but `chunk_size_`.
  };

  struct chunk {
    std::byte* packed = nullptr;    ///< The input, and later the result, unless they stay in place.
    std::byte* partial = nullptr;   ///< The host's reduction of this rank's share.
    std::byte* incoming = nullptr;  ///< Each host's of this rank's part.
    cursor start{};
    std::size_t count = 0;
    const std::byte* input = nullptr;
    std::byte* result = nullptr;
  };

  /// Few and aligned pieces for a short array.
  static std::size_t piece_of(std::size_t count, std::size_t pieces) {
    return round_up(divide_up(count, pieces), 64);
  }

  [[nodiscard]] std::size_t share_length(std::size_t count) const {
    return piece_of(count, lanes_);
  }

  [[nodiscard]] std::size_t part_length(std::size_t count) const {
    return piece_of(share_length(count), hosts_);
  }

  template <class Byte>
  std::span<Byte> share_of(Byte* data, std::size_t count, std::size_t size,
                           std::size_t lane) const {
    const std::size_t length = share_length(count) * size;
    return window(std::span(data, count * size), lane * length, length);
  }

  chunk& slot_of(std::size_t index) { return slots_[index % slots_.size()]; }

  void reserve_slots(std::size_t count) {
    const std::size_t packed = round_up(count, 64) * wide_;
    const std::size_t partial = share_length(count) * wide_;
    const std::size_t incoming = hosts_ * part_length(count) * wide_;
    const std::size_t local_incoming = local_.reduces_segments() ? 0 : neighbours_.size() * partial;
    std::byte* next = work_.reserve(scratch::relay,
                                    slots_.size() * (packed + partial + incoming) + local_incoming);
    for (chunk& slot : slots_) {
      slot = {next, next + packed, next + packed + partial};
      next += packed + partial + incoming;
    }
    local_incoming_ = next;
  }

  /// Calls `visit(segment, offset in it, offset in the range, count)`, and moves `at` on.
  template <class Visit>
  static void for_each_run(cursor& at, std::size_t count, Visit visit) {
    for (std::size_t done = 0; done < count;) {
      const std::size_t length = std::min(count - done, at.in->count - at.offset);
      visit(*at.in, at.offset, done, length);
      done += length;
      at = at.offset + length == at.in->count ? cursor{at.in + 1, 0}
                                              : cursor{at.in, at.offset + length};
    }
  }

  chunk& open(chunk& slot, cursor& next, std::size_t count) {
    const segment& first = *next.in;
    const std::size_t offset = next.offset * narrow_;
    const bool is_one_run = next.offset + count <= first.count;
    const bool packs = !is_one_run || plan_->widens();
    slot.start = next;
    slot.count = count;
    slot.input = packs ? slot.packed : first.input + offset;
    slot.result = is_one_run && first.output != nullptr ? first.output + offset : slot.packed;
    for_each_run(next, count, [&](const segment& from, auto skip, auto place, auto length) {
      if (plan_->widens()) {
        work_.convert(copy_direction::gather, plan_->widening, from.input + skip * narrow_,
                      slot.packed + place * wide_, length);
      } else if (packs) {
        // NOLINTNEXTLINE(*-const-cast): only read.
        work_.copy(copy_direction::gather, {const_cast<std::byte*>(from.input)}, narrow_, skip,
                   length, slot.packed + place * wide_);
      }
    });
    return slot;
  }

  void scatter(const chunk& slot) {
    const_bytes share = share_of(slot.input, slot.count, wide_, self_);
    if (neighbours_.size() > 1) {
      for (std::size_t lane = 0; lane < shards_.size(); ++lane) {
        shards_[lane] = share_of(slot.input, slot.count, wide_, lane);
      }
      neighbours_.reducescatter(work_, plan_->inside, shards_, self_, local_incoming_,
                                slot.partial);
      share = {slot.partial, share.size()};
    } else if (plan_->inside.rule.prescale != 1) {
      sum_.reduce(work_, plan_->inside, share, {1, 0}, slot.partial);
      share = {slot.partial, share.size()};
    }
    const std::size_t part = part_length(slot.count) * wide_;
    const std::size_t own = window(share, host_ * part, part).size();
    lane_.start_swap(
        [&](std::size_t host) { return window(share, host * part, part); },
        [&](std::size_t host) { return mutable_bytes(slot.incoming + host * part, own); }, part);
  }

  void reduce(const chunk& slot) {
    lane_.finish_swap();
    const mutable_bytes share = share_of(slot.result, slot.count, narrow_, self_);
    const std::size_t length = part_length(slot.count);
    const auto part_of = [&](std::size_t host) {
      return window(share, host * length * narrow_, length * narrow_);
    };
    const mutable_bytes own = part_of(host_);
    const std::size_t count = own.size() / narrow_;
    sum_.reduce(work_, plan_->between, {slot.incoming, count * wide_}, {hosts_, length * wide_},
                plan_->widens() ? slot.incoming : own.data());
    if (plan_->widens() && count != 0) {
      work_.convert(copy_direction::scatter, plan_->narrowing, slot.incoming, own.data(), count);
    }
    lane_.start_swap([&](std::size_t /*host*/) { return own; }, part_of, length * narrow_);
  }

  void gather(const chunk& slot) {
    lane_.finish_swap();
    if (neighbours_.size() > 1) {
      for (std::size_t lane = 0; lane < neighbours_.size(); ++lane) {
        offsets_[lane + 1] =
            offsets_[lane] + share_of(slot.result, slot.count, narrow_, lane).size();
      }
      const const_bytes own(slot.result + offsets_[self_], slot.result + offsets_[self_ + 1]);
      local_.allgather(own, slot.result, offsets_);
    }
    cursor at = slot.start;
    for_each_run(at, slot.count, [&](const segment& to, auto skip, auto place, auto length) {
      if (slot.result == slot.packed && to.output != nullptr) {
        work_.copy(copy_direction::scatter, {to.output}, narrow_, skip, length,
                   slot.packed + place * narrow_);
      }
    });
  }

  data_link& local_;
  workspace& work_;
  std::size_t host_;
  std::size_t hosts_;
  std::size_t self_;  // The local rank, which is the lane if there are that many.
  std::size_t lanes_;
  std::size_t chunk_size_;
  circle neighbours_;
  circle lane_;
  spaced_reducer sum_;
  std::vector<const_bytes> shards_;
  std::vector<std::size_t> offsets_;

  // The allreduce in progress.
  const stages* plan_ = nullptr;
  std::size_t narrow_ = 0;  // Bytes of an element in the tensors,
  std::size_t wide_ = 0;    // and in partial results.
  std::array<chunk, 3> slots_{};
  std::byte* local_incoming_ = nullptr;
};

}  // namespace hvcore::detail::hierarchy
