// The pipelined two-level allreduce.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/backends/hierarchical/chunk_cutter.hpp>
#include <hvcore/detail/backends/hierarchical/stages.hpp>
#include <hvcore/detail/bootstrap/host_layout.hpp>
#include <hvcore/detail/transport/network_reducer.hpp>

namespace hvcore::detail::hierarchical {

/// Returns the group of this rank's rail. A rank that is on no rail gets that of the first.
inline rank_group rail_group(collective_ops& cross, const host_layout& hosts) {
  const std::size_t rail = hosts.local_rank() < hosts.rail_count() ? hosts.local_rank() : 0;
  return {cross, hosts.rail(rail), hosts.host()};
}

/// Reduces first within each host and then between hosts. A rail is the ranks that have the same
/// local rank, one on every host. The data is cut into chunks, and a chunk into one share for each
/// rail. Every chunk takes three steps:
///
/// 1. Scatter. An intra-host reducescatter leaves each share on the host's rank of that rail, which
///    starts to send it.
/// 2. Reduce. The ranks of each rail reduce their share in the order of the hosts.
/// 3. Gather. An intra-host allgather gives every rank all the shares.
///
/// Each step runs one chunk behind the step before it, so the network is busy while a host works.
class reducer {
 public:
  /// A rank that `hosts` puts on a host of its own does not use `local`.
  reducer(collective_ops& local, collective_ops& cross, workspace& work, const host_layout& hosts,
          const config& settings, std::size_t message_size)
      : local_(local),
        work_(work),
        hosts_(hosts.host_count()),
        local_rank_(hosts.local_rank()),
        local_size_(hosts.neighbours().size()),
        rails_(hosts.rail_count()),
        has_two_levels_(hosts_ != hosts.size()),
        chunk_size_(chunk_size(settings, message_size)),
        this_host_(local),
        rail_(rail_group(cross, hosts)),
        shards_(local_size_),
        offsets_(local_size_ + 1) {}

  /// If `quantised` is not null, `how` is a sum of floats in host memory.
  void allreduce(const reduction& how, std::span<const segment> segments,
                 const quantiser* quantised = nullptr) {
    narrow_ = how.element.size;
    const allreduce_method method = method_for(how, segments, quantised != nullptr);
    const bool is_split =
        has_two_levels_ || method == allreduce_method::ring || quantised != nullptr;
    const stages plan = is_split ? stages(how) : stages::all_between_hosts(how);
    plan_ = &plan;
    wide_ = plan.inter_host.element.size;
    between_hosts_.prepare({plan.inter_host, plan.narrowing, quantised, method});

    // These two methods take many steps for each chunk, however short it is.
    const bool is_whole =
        method == allreduce_method::ring || method == allreduce_method::logarithmic;
    cutter_.cut(segments, is_whole ? chunk_cutter::no_limit : divide_up(chunk_size_, wide_),
                quantised != nullptr);
    reserve_slots();
    const std::size_t chunks = cutter_.chunks().size();
    for (std::size_t index = 0; index < chunks + 2; ++index) {
      if (index < chunks) {
        load(slot_of(index), cutter_.chunks()[index]);
        scatter(slot_of(index));
      }
      if (index >= 1 && index - 1 < chunks) {
        between_hosts_.reduce(slot_of(index - 1).share);
      }
      if (index >= 2) {
        gather(slot_of(index - 2));
      }
    }
  }

 private:
  /// The scratch memory and the state of one chunk that is in the pipeline.
  struct slot {
    std::byte* packed = nullptr;    ///< Holds the input or the result if no tensor can.
    std::byte* partial = nullptr;   ///< Holds this host's reduction of this rank's share.
    std::byte* incoming = nullptr;  ///< The scratch memory of the network_reducer.
    std::size_t first = 0;          ///< The chunk's first element among those of all segments.
    std::size_t count = 0;
    const std::byte* input = nullptr;  ///< Points into a tensor, or to `packed`.
    std::byte* result = nullptr;       ///< Points into a tensor, or to `packed`.
    network_array share{};
  };

  /// Returns the bytes of a chunk. It aims at one message for each rail and host, but keeps a chunk
  /// small enough for the caches.
  [[nodiscard]] std::size_t chunk_size(const config& settings, std::size_t message_size) const {
    constexpr std::size_t most = std::size_t{8} << 20;
    const std::size_t wanted =
        std::min(rails_ * hosts_ * std::clamp(message_size, cache_line, most), most);
    return settings.chunk_size != 0 ? std::min(settings.chunk_size, wanted) : wanted;
  }

  /// A quantised result is the same by every method but `exchange`, which rounds once less. So that
  /// method must not depend on how much has been fused.
  [[nodiscard]] allreduce_method method_for(const reduction& how, std::span<const segment> segments,
                                            bool is_quantised) const {
    std::size_t count = 0;
    for (const segment& each : segments) {
      count += each.count;
    }
    const std::size_t share = divide_up(count, rails_) * how.element.size;
    switch (pattern_for(hosts_, share)) {
      case network_pattern::logarithmic:
        return allreduce_method::logarithmic;
      case network_pattern::ring:
        return is_quantised || needs_one_level(how) ? allreduce_method::direct
                                                    : allreduce_method::ring;
      case network_pattern::direct:
        break;
    }
    // An exchange saves a step, but every host does all the arithmetic. It also sends more bytes,
    // unless there are two hosts and the elements are not widened.
    const std::size_t most_exchanged = hosts_ <= 2 ? 256 << 10 : 64 << 10;
    const bool is_cheap = is_quantised ? hosts_ <= 2 : (hosts_ - 1) * share <= most_exchanged;
    const bool widens = has_two_levels_ && is_half(how.element.type);
    return is_cheap && !widens ? allreduce_method::exchange : allreduce_method::direct;
  }

  /// Returns the length of a full share of `count` elements. The rounding keeps the shares aligned
  /// and the blocks of compression::int8 whole, and leaves a short chunk with only a few shares.
  [[nodiscard]] std::size_t share_length(std::size_t count) const {
    return rails_ == 1 ? count : round_up(divide_up(count, rails_), quantised_block_length);
  }

  /// Returns one rail's share of a chunk of `count` elements. It is empty for a local rank that
  /// belongs to no rail, because some other host has fewer ranks.
  template <class Byte>
  std::span<Byte> share_of(Byte* data, std::size_t count, std::size_t element_size,
                           std::size_t rail) const {
    const std::size_t length = share_length(count) * element_size;
    return window(std::span(data, count * element_size), rail * length, length);
  }

  slot& slot_of(std::size_t index) { return slots_[index % slots_.size()]; }

  void reserve_slots() {
    std::size_t count = 0;
    for (const chunk_cutter::chunk& each : cutter_.chunks()) {
      count = std::max(count, each.count);
    }
    const std::size_t packed = round_up(count * wide_, cache_line);
    const std::size_t partial = round_up(share_length(count) * wide_, cache_line);
    const std::size_t size = packed + partial + between_hosts_.scratch_size(share_length(count));
    const std::size_t used = std::min(slots_.size(), cutter_.chunks().size());
    const std::size_t local_incoming = local_.reduces_segments() ? 0 : local_size_ * partial;
    std::byte* next = work_.reserve(scratch::relay, used * size + local_incoming);
    for (slot& each : std::span(slots_).first(used)) {
      each = {next, next + packed, next + packed + partial};
      next += size;
    }
    local_incoming_ = next;
  }

  /// Puts a chunk into a slot. A chunk that lies within one segment is used in place, unless it has
  /// to be widened. Any other is packed.
  void load(slot& chunk, const chunk_cutter::chunk& range) {
    chunk.first = range.first;
    chunk.count = range.count;
    chunk.input = chunk.result = chunk.packed;
    cutter_.segments().for_each_run(range.first, range.count, [&](const segment_run& run) {
      const bool is_whole_chunk = run.count == range.count;
      const std::byte* const input = run.from.input + run.offset * narrow_;
      std::byte* const packed = chunk.packed + run.position * wide_;
      if (is_whole_chunk && run.from.output != nullptr) {
        chunk.result = run.from.output + run.offset * narrow_;
      }
      if (plan_->widens()) {
        work_.convert(copy_direction::gather, plan_->widening, input, packed, run.count);
      } else if (is_whole_chunk) {
        chunk.input = input;
      } else {
        // NOLINTNEXTLINE(*-const-cast): a gather only reads the tensor.
        const endpoint tensor{const_cast<std::byte*>(input)};
        work_.copy(copy_direction::gather, tensor, narrow_, 0, run.count, packed);
      }
    });
  }

  void scatter(slot& chunk) {
    const const_bytes own = share_of(chunk.input, chunk.count, wide_, local_rank_);
    chunk.share = {.input = chunk.partial,
                   .output = share_of(chunk.result, chunk.count, narrow_, local_rank_).data(),
                   .count = own.size() / wide_,
                   .longest = share_length(chunk.count),
                   .scratch = chunk.incoming};
    if (local_size_ > 1) {
      for (std::size_t rail = 0; rail < local_size_; ++rail) {
        shards_[rail] = share_of(chunk.input, chunk.count, wide_, rail);
      }
      this_host_.reducescatter(work_, plan_->intra_host, shards_, local_incoming_, chunk.partial);
    } else if (plan_->intra_host.rule.prescale != 1) {
      work_.reduce(plan_->intra_host, {&chunk.input, 1}, chunk.partial, chunk.count);
    } else {
      chunk.share.input = chunk.input;
    }
    between_hosts_.start(chunk.share);
  }

  void gather(const slot& chunk) {
    between_hosts_.finish(chunk.share);
    if (local_size_ > 1) {
      for (std::size_t rail = 0; rail < local_size_; ++rail) {
        offsets_[rail + 1] =
            offsets_[rail] + share_of(chunk.result, chunk.count, narrow_, rail).size();
      }
      const const_bytes own(chunk.result + offsets_[local_rank_],
                            chunk.result + offsets_[local_rank_ + 1]);
      local_.allgather(own, chunk.result, offsets_);
    }
    if (chunk.result == chunk.packed) {
      cutter_.segments().for_each_run(chunk.first, chunk.count, [&](const segment_run& run) {
        if (run.from.output != nullptr) {
          work_.copy(copy_direction::scatter, {run.from.output}, narrow_, run.offset, run.count,
                     chunk.packed + run.position * narrow_);
        }
      });
    }
  }

  collective_ops& local_;
  workspace& work_;
  std::size_t hosts_;
  std::size_t local_rank_;  // This is also the number of the rank's rail, if it has one.
  std::size_t local_size_;
  std::size_t rails_;
  bool has_two_levels_;  // Whether any host has several ranks.
  std::size_t chunk_size_;
  rank_group this_host_;
  rank_group rail_;
  network_reducer between_hosts_{rail_, work_};
  std::vector<const_bytes> shards_;
  std::vector<std::size_t> offsets_;

  // These describe the allreduce that is in progress.
  const stages* plan_ = nullptr;
  chunk_cutter cutter_;
  std::size_t narrow_ = 0;  // The size of an element in the tensors.
  std::size_t wide_ = 0;    // The size of an element in partial results.
  std::array<slot, 3> slots_{};
  std::byte* local_incoming_ = nullptr;
};

}  // namespace hvcore::detail::hierarchical
