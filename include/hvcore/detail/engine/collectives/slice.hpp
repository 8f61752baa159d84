// Cuts a long transfer into slices, which bounds the scratch memory that it needs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hvcore/detail/engine/operation.hpp>

namespace hvcore::detail {

/// At most `most` elements of each tensor in a batch, from element `first` on.
struct slice {
  batch tensors;
  std::size_t first = 0;
  std::size_t most = 0;

  [[nodiscard]] std::size_t count_in(const operand& tensor) const {
    return std::min(tensor.count - first, most);
  }
};

/// Calls `visit(slice)` for each slice of at most `bytes`. Fused tensors are always one slice. All
/// ranks cut in the same places, whatever the layouts of their tensors.
template <class Visit>
void for_each_slice(batch tensors, std::size_t bytes, Visit visit) {
  const operand& front = *tensors.front();
  if (tensors.size() > 1) {
    visit(slice{tensors, 0, SIZE_MAX});
    return;
  }
  const std::size_t most = front.size_bytes() <= bytes
                               ? front.count
                               : std::max<std::size_t>(bytes / front.element_size(), 1);
  for (std::size_t first = 0; first < front.count; first += most) {
    visit(slice{tensors, first, most});
  }
}

}  // namespace hvcore::detail
