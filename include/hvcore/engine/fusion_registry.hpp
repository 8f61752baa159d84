#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include <hvcore/backend.hpp>
#include <hvcore/engine/operation.hpp>
#include <hvcore/support/hash.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// Recognises tensors that lie in fusion buffers which the other ranks can reach.
class fusion_registry {
 public:
  /// Ranks add the same blocks in the same order, and so give them the same numbers.
  [[gnu::cold]] void add(const std::shared_ptr<const shared_block>& block, std::size_t size) {
    ++added_;
    if (block->peer_offsets.empty()) {
      return;
    }
    entry* vacant = nullptr;
    for (entry& each : entries_) {
      vacant = each.block.expired() ? &each : vacant;
    }
    const entry added{address(block->memory.get()), size, added_, block};
    (vacant != nullptr ? *vacant : entries_.push_back({})) = added;
  }

  /// Marks the operands of an allreduce that could be reduced in place, and adds where they lie to
  /// its digest. Ranks whose digests then agree all have them in the same places.
  void place(operation& op) const {
    const call_header& header = op.call.header;
    if (entries_.empty() || header.kind != collective::allreduce ||
        header.op == reduce_op::adasum || header.wire != compression::none) {
      return;
    }
    for (std::size_t index = 0; index < op.operands.size(); ++index) {
      place(op, index);
    }
  }

 private:
  struct entry {
    std::uintptr_t start = 0;
    std::size_t size = 0;
    std::uint64_t number = 0;
    std::weak_ptr<const shared_block> block;

    [[nodiscard]] bool holds(const endpoint& tensor, std::size_t bytes) const {
      return tensor.is_direct() && bytes <= size && address(tensor.data) - start <= size - bytes;
    }
  };

  static std::uintptr_t address(const std::byte* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer);
  }

  void place(operation& op, std::size_t index) const {
    operand& tensor = op.operands[index];
    for (const entry& each : entries_) {
      if (!each.holds(tensor.input, tensor.size_bytes()) ||
          !each.holds(tensor.output, tensor.size_bytes())) {
        continue;
      }
      // The addresses of a buffer that is gone may have been reused for anything.
      if (std::shared_ptr<const shared_block> block = each.block.lock()) {
        tensor.peer_offsets = block->peer_offsets.data();
        op.blocks.push_back(std::move(block));
        op.digest = hasher(op.digest)
                        .add(each.number << 32 | index)
                        .add(address(tensor.input.data) - each.start)
                        .add(address(tensor.output.data) - each.start)
                        .value();
        return;
      }
    }
  }

  lean_vector<entry> entries_;
  std::uint64_t added_ = 0;
};

}  // namespace hvcore::detail
