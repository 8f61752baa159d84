// Moves data straight between lists that have one tensor for each rank, as those of
// torch.distributed do. The core's own algorithms would need each list packed into one tensor.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <span>
#include <vector>

#include <hvcore/detail/engine/collectives/context.hpp>
#include <hvcore/detail/interface/output_allocator.hpp>
#include <hvcore/detail/kernels/cpu/overlap.hpp>

#include "outputs.hpp"

namespace hvcore::python {

/// Takes the place of a collective's algorithm and outputs. All ranks must use it for the same
/// call, which they ensure by a summary that no other call has. No rank may be joined.
class block_transfer final : public detail::typed_output<void> {
 public:
  /// There is a block for each rank in both lists. Each must be contiguous and in host memory.
  /// `sizes_agree` says that the call's summary has fixed the size of every block on every rank,
  /// and that each rank has a block of the largest size.
  block_transfer(std::span<const any_view> sends, std::span<const any_view> receives,
                 bool sizes_agree)
      : sizes_agree_(sizes_agree) {
    for (std::size_t rank = 0; rank < sends.size(); ++rank) {
      sends_.emplace_back(bytes_in(sends[rank]));
      receives_.push_back(bytes_in(receives[rank]));
      largest_ = std::max({largest_, sends_.back().size(), receives_.back().size()});
    }
  }

  /// Returns whether an output overlaps an input, apart from a block that stays where it is.
  [[nodiscard]] bool has_overlap(std::size_t self) const {
    for (std::size_t from = 0; from < receives_.size(); ++from) {
      const const_bytes output = receives_[from];
      const bool stays = from == self && output.data() == sends_[self].data();
      const auto overlaps = [&](const_bytes input) { return detail::overlap(input, output); };
      if (!stays && std::ranges::any_of(sends_, overlaps)) {
        return true;
      }
    }
    return false;
  }

  static void run(detail::transfer_context& context, detail::batch tensors) {
    const detail::operand& model = *tensors.front();
    auto& self = static_cast<block_transfer&>(*model.owner->result);
    if (!self.sizes_agree_) {
      self.compare_sizes(context, model.element_size());
    }
    context.ops().alltoall(self.sends_, self.receives_, self.largest_);
  }

  void take() override {}

 private:
  /// What a rank tells each other rank, in bytes.
  struct sizes {
    std::size_t sent;
    std::size_t expected;
    std::size_t largest;
  };

  static mutable_bytes bytes_in(const any_view& view) {
    return {static_cast<std::byte*>(view.data()), view.size() * view.element().size};
  }

  /// Two ranks that disagree about a block leave it out, and both get a mismatch_error.
  void compare_sizes(detail::transfer_context& context, std::size_t element_size) {
    std::vector<sizes> own(context.ranks);
    std::vector<sizes> theirs(context.ranks);
    for (std::size_t rank = 0; rank < context.ranks; ++rank) {
      own[rank] = {sends_[rank].size(), receives_[rank].size(), largest_};
      context.sends[rank] = std::as_bytes(std::span(&own[rank], 1));
      context.receives[rank] = std::as_writable_bytes(std::span(&theirs[rank], 1));
    }
    context.ops().alltoall(context.sends, context.receives, sizeof(sizes));

    const auto refuse = [&](std::size_t from, std::size_t sent, std::size_t to,
                            std::size_t expected) {
      thrown = std::make_exception_ptr(mismatch_error(
          describe_wrong_size(from, sent / element_size, to, expected / element_size)));
    };
    for (std::size_t rank = 0; rank < context.ranks; ++rank) {
      largest_ = std::max(largest_, theirs[rank].largest);
      if (own[rank].sent != theirs[rank].expected) {
        refuse(context.self, own[rank].sent, rank, theirs[rank].expected);
        sends_[rank] = {};
      }
      if (theirs[rank].sent != own[rank].expected) {
        refuse(rank, theirs[rank].sent, context.self, own[rank].expected);
        receives_[rank] = {};
      }
    }
  }

  std::vector<const_bytes> sends_;
  std::vector<mutable_bytes> receives_;
  std::size_t largest_ = 0;
  bool sizes_agree_;
};

}  // namespace hvcore::python
