// Allgather, and the collectives that are made of it: byte strings and sparse allreduce.
#pragma once

#include <cstddef>

#include <hvcore/engine/collectives/context.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// Gathers one batch: first every rank's row counts, then the rows.
class batch_gatherer {
 public:
  batch_gatherer(transfer_context& context, batch tensors) : context_(context), tensors_(tensors) {}

  void run() {
    gather_row_counts();
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      allocate(index);
    }
    // Only now are the sizes known that decide which tensors are worth packing together.
    for (std::size_t first = 0, end = 0; first < tensors_.size(); first = end) {
      std::size_t packed = output_bytes(end++);
      while (end < tensors_.size() && is_small(first) && is_small(end) &&
             (packed += output_bytes(end)) <= context_.fusion_size(*context_.path)) {
        ++end;
      }
      gather(first, end);
    }
  }

 private:
  [[nodiscard]] std::size_t rows(std::size_t rank, std::size_t index) const {
    return context_.sizes[rank * tensors_.size() + index];
  }

  [[nodiscard]] std::size_t count(std::size_t rank, std::size_t index) const {
    return rows(rank, index) * tensors_[index]->row_count();
  }

  /// The elements of an output that come from ranks below `end`.
  [[nodiscard]] std::size_t count_before(std::size_t end, std::size_t index) const {
    std::size_t total = 0;
    for (std::size_t rank = 0; rank < end; ++rank) {
      total += count(rank, index);
    }
    return total;
  }

  [[nodiscard]] std::size_t output_bytes(std::size_t index) const {
    return count_before(context_.ranks, index) * tensors_[index]->element_size();
  }

  [[nodiscard]] bool is_small(std::size_t index) const {
    return output_bytes(index) <= context_.path->pack_size;
  }

  void gather_row_counts() {
    context_.sizes.resize(context_.ranks * tensors_.size());
    if (context_.all_attached) {
      for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
        context_.sizes[rank] = load_unaligned<std::size_t>(context_.attachments[rank].data());
      }
      return;
    }
    std::size_t* const own = &context_.sizes[context_.self * tensors_.size()];
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      own[index] = tensors_[index]->rows();
    }
    context_.allgather_evenly(bytes_of(own, tensors_.size()),
                              reinterpret_cast<std::byte*>(context_.sizes.data()));
  }

  void allocate(std::size_t index) {
    operand& tensor = *tensors_[index];
    const operation& op = *tensor.owner;
    context_.rows.clear();
    std::size_t total = 0;
    for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
      total += context_.rows.push_back(rows(rank, index));
    }
    if (op.result != nullptr && &tensor == op.operands.data()) {
      op.result->averaged_ranks = context_.averaged_ranks(op);
      op.result->note_rows(context_.rows);
    }
    const std::size_t own_offset = count_before(context_.self, index) * tensor.element_size();
    allocate_output(context_, tensor, total,
                    {.allowed = true, .shift = static_cast<std::ptrdiff_t>(own_offset)});
  }

  /// On the wire, each rank's block holds its rows of tensors `first` to `end`, one after another.
  void gather(std::size_t first, std::size_t end) {
    lean_vector<std::size_t>& offsets = context_.offsets;
    offsets[0] = 0;
    for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
      offsets[rank + 1] = offsets[rank];
      for (std::size_t index = first; index < end; ++index) {
        offsets[rank + 1] += count(rank, index) * tensors_[index]->element_size();
      }
    }
    if (offsets.back() == 0) {
      return;
    }
    const operand& front = *tensors_[first];
    const bool lands_in_output = end - first == 1 && front.output.is_direct();
    std::byte* const blocks = lands_in_output
                                  ? front.output.data
                                  : context_.work().reserve(scratch::staging, offsets.back());
    const_bytes own(blocks + offsets[context_.self], blocks + offsets[context_.self + 1]);
    if (end - first == 1 && front.input.is_direct()) {
      own = {front.input.data, front.size_bytes()};
    } else {
      pack(first, end, blocks + offsets[context_.self]);
    }
    context_.link().allgather(own, blocks, offsets);
    if (!lands_in_output) {
      unpack(first, end, blocks);
    }
  }

  void pack(std::size_t first, std::size_t end, std::byte* block) const {
    for (const operand* tensor : tensors_.subspan(first, end - first)) {
      context_.load(*tensor, 0, tensor->count, block);
      block += tensor->size_bytes();
    }
  }

  /// Uses up `offsets`.
  void unpack(std::size_t first, std::size_t end, const std::byte* blocks) {
    for (std::size_t index = first; index < end; ++index) {
      const operand& tensor = *tensors_[index];
      std::size_t done = 0;
      for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
        const std::size_t length = count(rank, index);
        context_.store(tensor, done, length, blocks + context_.offsets[rank]);
        context_.offsets[rank] += length * tensor.element_size();
        done += length;
      }
    }
  }

  transfer_context& context_;
  batch tensors_;
};

inline void run_allgather(transfer_context& context, batch tensors) {
  batch_gatherer(context, tensors).run();
}

}  // namespace hvcore::detail
