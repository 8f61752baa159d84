// The collectives on GPU memory for cuda_staged_backend, and for the inter-host level of a
// hierarchy.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <hvcore/detail/backends/cuda/device_ops.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// Carries GPU memory over the host backend, through two sets of pinned buffers. While the host
/// backend transfers one chunk, the GPU uploads the previous chunk and downloads the next. A call
/// blocks until its last transfer on the host is done, and leaves only the last upload queued.
class staged_ops final : public device_ops {
 public:
  template <class Host>
  static std::unique_ptr<staged_ops> connect(Host& /*host*/, const ops_context& context) {
    return std::make_unique<staged_ops>(context);
  }

  /// A chunk is divided evenly among the ranks, but no piece is smaller than `least_piece`.
  explicit staged_ops(const ops_context& context, std::size_t least_piece = 0)
      : device_ops(context),
        chunk_size_(
            group().chunk_size(std::min<std::size_t>(4 << 20, group().properties().transfer_size))),
        piece_size_(round_up(std::max(divide_up(chunk_size_, ranks()), least_piece), cache_line)),
        sends_(ranks()),
        receives_(ranks()),
        offsets_(ranks() + 1) {
    group().all_or_none<resource_error>([&] {
      const std::size_t size = piece_size_ * ranks();
      memory_ = allocate_pinned(4 * size);
      stages_[0] = {memory_.get(), memory_.get() + size, make_event()};
      stages_[1] = {memory_.get() + 2 * size, memory_.get() + 3 * size, make_event()};
    });
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
    copy_own(sends, receives);
    const auto piece_of = [&](const auto& parts, std::size_t rank, std::size_t first) {
      return window(parts[rank], first, rank != self() ? piece_size_ : 0);
    };
    const auto fetch = [&](std::size_t first, const stage& via) {
      for (std::size_t rank = 0; rank < ranks(); ++rank) {
        download(piece_of(sends, rank, first), via.outgoing + rank * piece_size_);
      }
    };
    stream_through(largest, piece_size_, fetch, [&](std::size_t first, const stage& via) {
      for (std::size_t rank = 0; rank < ranks(); ++rank) {
        sends_[rank] = {via.outgoing + rank * piece_size_, piece_of(sends, rank, first).size()};
        receives_[rank] = {via.incoming + rank * piece_size_,
                           piece_of(receives, rank, first).size()};
      }
      group().ops().alltoall(sends_, receives_, std::min(largest - first, piece_size_));
      for (std::size_t rank = 0; rank < ranks(); ++rank) {
        upload(receives_[rank].data(), piece_of(receives, rank, first));
      }
    });
  }

  void broadcast(mutable_bytes data, int root) override {
    const bool is_root = root == place().rank;
    const auto fetch = [&](std::size_t first, const stage& via) {
      download(window(data, first, is_root ? chunk_size_ : 0), via.outgoing);
    };
    stream_through(data.size(), chunk_size_, fetch, [&](std::size_t first, const stage& via) {
      const mutable_bytes part = window(data, first, chunk_size_);
      group().ops().broadcast({is_root ? via.outgoing : via.incoming, part.size()}, root);
      upload(via.incoming, is_root ? mutable_bytes() : part);
    });
  }

  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    const auto block_of = [&](std::size_t rank) {
      return mutable_bytes(output + offsets[rank], output + offsets[rank + 1]);
    };
    copy_async(block_of(self()).data(), input.data(), input.size(), flushed_stream());
    const auto fetch = [&](std::size_t first, const stage& via) {
      download(window(input, first, piece_size_), via.outgoing);
    };
    stream_through(
        largest_block(offsets), piece_size_, fetch, [&](std::size_t first, const stage& via) {
          for (std::size_t rank = 0; rank < ranks(); ++rank) {
            offsets_[rank + 1] = offsets_[rank] + window(block_of(rank), first, piece_size_).size();
          }
          group().ops().allgather({via.outgoing, window(input, first, piece_size_).size()},
                                  via.incoming, offsets_);
          for (std::size_t rank = 0; rank < ranks(); ++rank) {
            upload(via.incoming + offsets_[rank],
                   window(block_of(rank), first, rank != self() ? piece_size_ : 0));
          }
        });
  }

  bool reduces_array(element_type type, reduce_op op) override {
    return group().ops().reduces_array(type, op);
  }

  void reduce_array(const std::byte* input, std::byte* output, std::size_t count, element_type type,
                    reduce_op op, int root) override {
    const std::size_t size = traits_of(type).size;
    const std::size_t step = chunk_size_ / size * size;
    const auto fetch = [&](std::size_t first, const stage& via) {
      download(window(const_bytes(input, count * size), first, step), via.outgoing);
    };
    stream_through(count * size, step, fetch, [&](std::size_t first, const stage& via) {
      const mutable_bytes part = window(mutable_bytes(output, count * size), first, step);
      group().ops().reduce_array(via.outgoing, via.incoming, part.size() / size, type, op, root);
      upload(via.incoming, root == all_ranks || root == place().rank ? part : mutable_bytes());
    });
  }

 private:
  /// The pinned buffers for one chunk.
  struct stage {
    std::byte* outgoing = nullptr;
    std::byte* incoming = nullptr;
    unique_event fetched;  ///< It completes when `outgoing` has been filled.
  };

  void download(const_bytes from, std::byte* to) const {
    copy_async(to, from.data(), from.size(), flushed_stream());
  }

  void upload(const std::byte* from, mutable_bytes to) const {
    copy_async(to.data(), from, to.size(), flushed_stream());
  }

  /// Pipelines `size` bytes in chunks of `step`. For each chunk, `fetch(first, stage)` queues the
  /// downloads, and `transfer(first, stage)` runs the host collective and queues the uploads. A
  /// stage's event is recorded after the uploads of its previous use, so when the event has
  /// completed, `incoming` is free too.
  template <class Fetch, class Transfer>
  void stream_through(std::size_t size, std::size_t step, Fetch fetch, Transfer transfer) {
    const auto stage_of = [&](std::size_t first) -> const stage& {
      return stages_[first / step % 2];
    };
    const auto start_fetching = [&](std::size_t first) {
      if (first < size) {
        fetch(first, stage_of(first));
        record(stage_of(first).fetched, flushed_stream());
      }
    };
    start_fetching(0);
    for (std::size_t first = 0; first < size; first += step) {
      start_fetching(first + step);
      group().await([&] { return has_happened(stage_of(first).fetched); }, {place().rank});
      // If a rank has failed, earlier work may have been cancelled, and this data may be wrong.
      group().check_peers();
      transfer(first, stage_of(first));
    }
  }

  std::size_t chunk_size_;
  std::size_t piece_size_;  // The part of a chunk that is meant for one rank.
  pinned_memory memory_;
  std::array<stage, 2> stages_;
  std::vector<const_bytes> sends_;
  std::vector<mutable_bytes> receives_;
  std::vector<std::size_t> offsets_;
};

}  // namespace HVCORE_CUDA_NAMESPACE
