// Tensor fusion: decides which tensors are transferred together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hvcore/detail/support/hash_table.hpp>

namespace hvcore::detail {

/// Gathers items of one kind into batches of bounded size, in time linear in their number. The
/// plan depends only on the sequence of add() calls, so all ranks arrive at the same one.
template <class Item>
class fusion_planner {
 public:
  /// An item of this `kind` gets a batch of its own.
  static constexpr std::uint64_t alone = 0;

  /// `batch_bytes` limits the size of a batch. It must be the same for all items of a kind.
  void add(Item item, std::uint64_t kind, std::size_t bytes, std::size_t batch_bytes) {
    std::size_t index = batches_.size();
    if (kind != alone && bytes <= batch_bytes && batch_bytes != 0) {
      std::size_t* const open = open_.find(kind);
      if (open != nullptr && batches_[*open].bytes + bytes <= batch_bytes) {
        index = *open;
      } else {
        open_[kind] = index;
      }
    }
    if (index == batches_.size()) {
      batches_.push_back({.kind = kind});
    }
    batches_[index].bytes += bytes;
    ++batches_[index].size;
    added_.push_back({item, index});
  }

  /// Calls `run(span of items)` for each batch, in the order of their first items, and starts a
  /// new plan. Items keep their order within a batch.
  template <class Run>
  void drain(Run run) {
    std::size_t total = 0;
    for (batch& each : batches_) {
      each.end = total;
      total += each.size;
    }
    sorted_.resize(total);
    for (const placed& each : added_) {
      sorted_[batches_[each.batch].end++] = each.item;
    }
    for (const batch& each : batches_) {
      run(std::span<const Item>(sorted_).subspan(each.end - each.size, each.size));
      if (each.kind != alone) {
        open_.erase(each.kind);
      }
    }
    batches_.clear();
    added_.clear();
  }

 private:
  struct batch {
    std::uint64_t kind = alone;
    std::size_t bytes = 0;
    std::size_t size = 0;
    std::size_t end = 0;  // An index into `sorted_`.
  };

  struct placed {
    Item item;
    std::size_t batch;
  };

  hash_table<std::size_t> open_;  // For each kind, the batch that is being filled.
  std::vector<batch> batches_;
  std::vector<placed> added_;
  std::vector<Item> sorted_;
};

}  // namespace hvcore::detail
