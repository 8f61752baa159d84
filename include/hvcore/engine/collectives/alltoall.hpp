#pragma once

#include <algorithm>
#include <cstddef>

#include <hvcore/engine/collectives/context.hpp>
#include <hvcore/negotiation/mismatch.hpp>

namespace hvcore::detail {

/// What each rank tells each other rank before the rows travel.
struct row_notice {
  std::size_t rows;       ///< For the rank that is told.
  std::size_t most_rows;  ///< For any rank.
  std::size_t lost_rows;  ///< For joined ranks, which could not take them.
};

/// Runs one alltoall: first the row counts, then the rows.
class row_exchanger {
 public:
  row_exchanger(transfer_context& context, operand& tensor)
      : context_(context),
        tensor_(tensor),
        op_(*tensor.owner),
        row_bytes_(tensor.row_count() * tensor.element_size()) {}

  void run() {
    if (!learn_row_counts()) {
      return;
    }
    std::size_t total = 0;
    for (const std::size_t rows : context_.rows) {
      total += rows;
    }
    if (op_.result != nullptr) {
      op_.result->note_rows(context_.rows);
    }
    allocate_output(context_, tensor_, total, {});

    const bool lands_in_output = tensor_.output.is_direct();
    std::byte* const output = lands_in_output
                                  ? tensor_.output.data
                                  : context_.work().reserve(scratch::spare, total * row_bytes_);
    exchange_rows(contiguous_input(), output);
    if (!lands_in_output) {
      context_.store(tensor_, 0, total * tensor_.row_count(), output);
    }
  }

 private:
  [[nodiscard]] std::size_t rows_for(std::size_t rank) const {
    return op_.splits.empty() ? tensor_.rows() / context_.ranks : op_.splits[rank];
  }

  /// Fills `context_.rows` and `most_rows_`. Returns false, on all ranks, if rows would be lost.
  bool learn_row_counts() {
    context_.rows.resize(context_.ranks);
    if (context_.all_attached) {
      read_attached_splits();
      return true;
    }
    const std::byte* const heard = exchange_notices();
    for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
      const auto notice = load_unaligned<row_notice>(heard + rank * sizeof(row_notice));
      context_.rows[rank] = notice.rows;
      most_rows_ = std::max(most_rows_, notice.most_rows);
      if (notice.lost_rows != 0) {
        op_.fail(failure::category::mismatch,
                 {"alltoall of ", label_of(op_.call), ": rank ", rank, " sends ", notice.lost_rows,
                  " rows to ranks that have joined"});
        return false;
      }
    }
    return true;
  }

  /// A rank attaches its splits or, if it has none, its number of rows.
  void read_attached_splits() {
    for (std::size_t from = 0; from < context_.ranks; ++from) {
      const const_bytes attached = context_.attachments[from];
      const bool has_splits = attached.size() == context_.ranks * sizeof(std::size_t);
      for (std::size_t to = 0; to < context_.ranks; ++to) {
        const auto value = load_unaligned<std::size_t>(attached.data() +
                                                       (has_splits ? to : 0) * sizeof(std::size_t));
        const std::size_t rows = has_splits ? value : value / context_.ranks;
        most_rows_ = std::max(most_rows_, rows);
        context_.rows[from] = to == context_.self ? rows : context_.rows[from];
      }
    }
  }

  const std::byte* exchange_notices() {
    row_notice own{};
    for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
      own.most_rows = std::max(own.most_rows, rows_for(rank));
      own.lost_rows += op_.contributes(static_cast<int>(rank)) ? 0 : rows_for(rank);
    }
    std::byte* const told =
        context_.host_work.reserve(scratch::staging, context_.ranks * sizeof(own));
    std::byte* const heard =
        context_.host_work.reserve(scratch::incoming, context_.ranks * sizeof(own));
    for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
      own.rows = rows_for(rank);
      store_unaligned(told + rank * sizeof(own), own);
      context_.sends[rank] = {told + rank * sizeof(own), sizeof(own)};
      context_.receives[rank] = {heard + rank * sizeof(own), sizeof(own)};
    }
    context_.host.link->alltoall(context_.sends, context_.receives, sizeof(own));
    return heard;
  }

  const std::byte* contiguous_input() {
    if (tensor_.input.is_direct()) {
      return tensor_.input.data;
    }
    std::byte* const copy = context_.work().reserve(scratch::staging, tensor_.size_bytes());
    context_.load(tensor_, 0, tensor_.count, copy);
    return copy;
  }

  void exchange_rows(const std::byte* input, std::byte* output) {
    for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
      context_.sends[rank] = {input, rows_for(rank) * row_bytes_};
      context_.receives[rank] = {output, context_.rows[rank] * row_bytes_};
      input += context_.sends[rank].size();
      output += context_.receives[rank].size();
    }
    context_.link().alltoall(context_.sends, context_.receives, most_rows_ * row_bytes_);
  }

  transfer_context& context_;
  operand& tensor_;
  operation& op_;
  std::size_t row_bytes_;
  std::size_t most_rows_ = 0;  // That any rank sends to any.
};

inline void run_alltoall(transfer_context& context, batch tensors) {
  row_exchanger(context, *tensors.front()).run();
}

}  // namespace hvcore::detail
