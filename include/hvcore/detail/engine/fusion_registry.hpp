// Recognises tensors that lie in fusion buffers, so that they can be reduced with no copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/engine/operation.hpp>
#include <hvcore/detail/support/hash.hpp>

namespace hvcore::detail {

/// Lists the fusion buffers whose memory the other ranks can reach. The engine's mutex guards it.
class fusion_registry {
  struct entry {
    std::uintptr_t start = 0;
    std::size_t size = 0;
    std::uint64_t number = 0;
    std::weak_ptr<const shared_block> block;
    const std::ptrdiff_t* peer_offsets = nullptr;

    [[nodiscard]] bool holds(const endpoint& tensor, std::size_t bytes) const {
      return tensor.is_direct() && bytes <= size && address(tensor.data) - start <= size - bytes;
    }
  };

 public:
  /// The offsets of a tensor's input and output in one buffer. It is valid until the next add().
  struct placement {
    const entry* buffer = nullptr;  ///< Null if they do not both lie in one buffer.
    std::size_t input = 0;
    std::size_t output = 0;

    explicit operator bool() const { return buffer != nullptr; }

    /// Extends a digest. If the ranks' results agree, they all have tensor `index` in this place.
    [[nodiscard]] std::uint64_t added_to(std::uint64_t digest, std::size_t index) const {
      return hasher(digest).add(buffer->number << 32 | index).add(input).add(output).value();
    }
  };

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
    const entry added{address(block->memory.get()), size, added_, block,
                      block->peer_offsets.data()};
    (vacant != nullptr ? *vacant : entries_.emplace_back()) = added;
  }

  [[nodiscard]] placement find(const endpoint& input, const endpoint& output,
                               std::size_t bytes) const {
    for (const entry& each : entries_) {
      // The addresses of a buffer that is gone may have been reused for anything.
      if (each.holds(input, bytes) && each.holds(output, bytes) && !each.block.expired()) {
        return {&each, address(input.data) - each.start, address(output.data) - each.start};
      }
    }
    return {};
  }

  /// Marks the operands that could be reduced where they lie, and adds their places to the digest.
  void place(operation& op) const {
    const call_header& header = op.call.header;
    if (!entries_.empty() && traits_of(header.kind).zero_copy && is_elementwise(header)) {
      place_operands(op);
    }
  }

 private:
  [[gnu::noinline]] void place_operands(operation& op) const {
    op.blocks.clear();
    for (std::size_t index = 0; index < op.operands.size(); ++index) {
      operand& tensor = op.operands[index];
      const placement found = find(tensor.input, tensor.output, tensor.size_bytes());
      if (found && op.blocks.emplace_back(found.buffer->block.lock())) {
        tensor.peer_offsets = found.buffer->peer_offsets;
        op.digest = found.added_to(op.digest, index);
      }
    }
  }

  static std::uintptr_t address(const std::byte* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer);
  }

  std::vector<entry> entries_;
  std::uint64_t added_ = 0;
};

}  // namespace hvcore::detail
