#pragma once

#include <cstddef>

#include <hvcore/engine/collectives/context.hpp>

namespace hvcore::detail {

inline void broadcast_through_staging(transfer_context& context, const slice& part, int root) {
  std::size_t bytes = 0;
  for (const operand* tensor : part.tensors) {
    bytes += part.count_in(*tensor) * tensor->element_size();
  }
  std::byte* const staging = context.work().reserve(scratch::staging, bytes);
  const auto for_each_place = [&](auto copy) {
    std::byte* place = staging;
    for (const operand* tensor : part.tensors) {
      copy(*tensor, part.count_in(*tensor), place);
      place += part.count_in(*tensor) * tensor->element_size();
    }
  };
  if (context.rank == root) {
    for_each_place([&](const operand& tensor, std::size_t count, std::byte* place) {
      context.load(tensor, part.first, count, place);
    });
  }
  context.link().broadcast({staging, bytes}, root);
  if (context.rank != root) {
    for_each_place([&](const operand& tensor, std::size_t count, const std::byte* place) {
      context.store(tensor, part.first, count, place);
    });
  }
}

inline void run_broadcast(transfer_context& context, batch tensors) {
  const operand& front = *tensors.front();
  const int root = front.owner->call.header.root;
  const std::size_t size = front.element_size();
  if (!context.attachments.empty()) {
    if (context.rank != root) {
      context.store(front, 0, front.count,
                    context.attachments[static_cast<std::size_t>(root)].data());
    }
    return;
  }
  for_each_slice(tensors, context.path->transfer_size, [&](const slice& part) {
    if (tensors.size() == 1 && front.output.is_direct()) {
      context.link().broadcast({front.output.data + part.first * size, part.count_in(front) * size},
                               root);
    } else {
      broadcast_through_staging(context, part, root);
    }
  });
}

}  // namespace hvcore::detail
