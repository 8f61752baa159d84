// Sorts by integer keys. The callers share this function because each use of std::sort is slow to
// compile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// Returns the positions of `keys` in ascending order of key. Equal keys keep their order.
std::vector<std::size_t> sorted_order(const std::vector<std::int64_t>& keys);

}  // namespace hvcore::detail

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/order.hpp>
#endif
