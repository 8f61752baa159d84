// Allreduce and reducescatter on shared memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/backends/shm/pipeline.hpp>
#include <hvcore/detail/kernels/cpu/line_copy.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/transport/segment_walker.hpp>

namespace hvcore::detail::shm {

/// Each rank owns a share of the elements, and combines all ranks' values of that share in rank
/// order. The time goes into moving cache lines between cores and not into arithmetic, so both
/// algorithms here move each line as few times as they can.
class reducer {
 public:
  explicit reducer(pipeline& pipe)
      : pipe_(pipe),
        self_(static_cast<std::size_t>(pipe.rank())),
        inputs_(static_cast<std::size_t>(pipe.size())),
        outputs_(inputs_.size()) {}

  void allreduce(const reduction& how, std::span<const segment> segments) {
    segments_.assign(segments);
    // Shares are whole cache lines, so that two ranks do not write to the same line.
    share_ = round_up(divide_up(segments_.size(), inputs_.size()), cache_line / how.element.size);
    if (segments.front().peer_offsets != nullptr) {
      reduce_zero_copy(how);
    } else {
      reduce_by_copying(how);
    }
  }

  void reducescatter(const reduction& how, std::span<const const_bytes> shards, std::byte* output) {
    std::size_t largest = 0;
    for (const const_bytes shard : shards) {
      largest = std::max(largest, shard.size());
    }
    const auto fill = [&](std::size_t chunk) {
      pipe_.for_each_peer([&](int peer) {
        const const_bytes part = window(shards[static_cast<std::size_t>(peer)],
                                        chunk * pipe_.piece_size(), pipe_.piece_size());
        copy_lines(pipe_.piece(chunk, pipe_.rank(), peer), part.data(), part.size());
      });
    };
    const auto consume = [&](std::size_t chunk) {
      const std::size_t offset = chunk * pipe_.piece_size();
      const const_bytes own = window(shards[self_], offset, pipe_.piece_size());
      if (!own.empty()) {
        point_at_pieces(chunk, 0, own.data(), output + offset);
        // No rank collects the result from the pieces. It is written there all the same, because a
        // line that was only read stays shared, and its owner would be slow to write it again.
        how.kernel(how.rule, inputs_, outputs_, own.size() / how.element.size);
      }
    };
    pipe_.run(divide_up(largest, pipe_.piece_size()), fill, consume);
  }

 private:
  /// Visits the runs of up to `count` elements, starting at element `first` of the share of `rank`.
  [[gnu::noinline]] void for_each_run(int rank, std::size_t first, std::size_t count,
                                      std::size_t element_size,
                                      function_ref<void(const segment_run&)> visit) const {
    const auto prefetch_and_visit = [&](const segment_run& run) {
      // The copy and the kernels prefetch within one array, which does not reach the next segment.
      if (run.remaining != 0) {
        const segment& next = run.next_segment();
        const std::size_t bytes = std::min(next.count, run.remaining) * element_size;
        prefetch_for_read(next.input, std::min(bytes, prefetch_distance));
      }
      visit(run);
    };
    segments_.for_each_run(static_cast<std::size_t>(rank) * share_ + first,
                           std::min(count, share_ - first), prefetch_and_visit);
  }

  /// Sets the kernel's arguments to this rank's piece of every slot, `position` bytes in, so that
  /// the result overwrites the other ranks' inputs. This rank's input and output are its own
  /// memory.
  void point_at_pieces(std::size_t chunk, std::size_t position, const std::byte* own_input,
                       std::byte* own_output) {
    for (std::size_t rank = 0; rank < inputs_.size(); ++rank) {
      outputs_[rank] = pipe_.piece(chunk, static_cast<int>(rank), pipe_.rank()) + position;
      inputs_[rank] = outputs_[rank];
    }
    inputs_[self_] = own_input;
    // A rank that wants no result writes it to its own piece, which no rank reads.
    if (own_output != nullptr) {
      outputs_[self_] = own_output;
    }
  }

  /// Reduces tensors in private memory. A rank copies each owner's elements from the tensors to a
  /// slot, and the owner overwrites them with the result. Each cache line thus goes to the owner
  /// once and comes back once.
  void reduce_by_copying(const reduction& how) {
    const std::size_t size = how.element.size;
    const std::size_t step = pipe_.piece_size() / size;
    const auto fill = [&](std::size_t chunk) {
      pipe_.for_each_peer([&](int peer) {
        std::byte* const piece = pipe_.piece(chunk, pipe_.rank(), peer);
        for_each_run(peer, chunk * step, step, size, [&](const segment_run& run) {
          copy_lines(piece + run.position * size, run.from.input + run.offset * size,
                     run.count * size);
        });
      });
    };
    const auto consume = [&](std::size_t chunk) {
      for_each_run(pipe_.rank(), chunk * step, step, size, [&](const segment_run& run) {
        std::byte* const output = run.from.output;
        point_at_pieces(chunk, run.position * size, run.from.input + run.offset * size,
                        output != nullptr ? output + run.offset * size : nullptr);
        how.kernel(how.rule, inputs_, outputs_, run.count);
      });
    };
    const auto collect = [&](std::size_t chunk) {
      pipe_.for_each_peer([&](int peer) {
        const std::byte* const piece = pipe_.piece(chunk, pipe_.rank(), peer);
        for_each_run(peer, chunk * step, step, size, [&](const segment_run& run) {
          if (run.from.output != nullptr) {
            copy_lines(run.from.output + run.offset * size, piece + run.position * size,
                       run.count * size);
          }
        });
      });
    };
    pipe_.run(divide_up(share_, step), fill, consume, collect);
  }

  /// Reduces tensors in fusion buffers, zero-copy: the owner of a share reads and writes every
  /// rank's tensor in place. No barrier is needed at the start, because the round of negotiation
  /// that matched the call has already shown that all inputs are ready.
  void reduce_zero_copy(const reduction& how) {
    for_each_run(pipe_.rank(), 0, share_, how.element.size, [&](const segment_run& run) {
      const std::size_t offset = run.offset * how.element.size;
      for (std::size_t rank = 0; rank < inputs_.size(); ++rank) {
        inputs_[rank] = run.from.input + offset + run.from.peer_offsets[rank];
        outputs_[rank] = run.from.output + offset + run.from.peer_offsets[rank];
      }
      how.kernel(how.rule, inputs_, outputs_, run.count);
    });
    pipe_.barrier();
  }

  pipeline& pipe_;
  std::size_t self_;

  // These are the kernel's arguments, indexed by rank.
  std::vector<const std::byte*> inputs_;
  std::vector<std::byte*> outputs_;

  // These describe the allreduce in progress.
  segment_walker segments_;
  std::size_t share_ = 0;  // The number of elements that each rank owns.
};

}  // namespace hvcore::detail::shm
