// Defines what <hvcore/detail/support/order.hpp> declares.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <hvcore/detail/support/order.hpp>

namespace hvcore::detail {

HVCORE_INLINE std::vector<std::size_t> sorted_order(const std::vector<std::int64_t>& keys) {
  std::vector<std::size_t> order(keys.size());
  for (std::size_t position = 0; position < order.size(); ++position) {
    order[position] = position;
  }
  std::sort(order.data(), order.data() + order.size(), [&](std::size_t a, std::size_t b) {
    return keys[a] != keys[b] ? keys[a] < keys[b] : a < b;
  });
  return order;
}

}  // namespace hvcore::detail
