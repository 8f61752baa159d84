#pragma once

#include <cstddef>
#include <cstdlib>
#include <type_traits>

namespace hvcore::detail {

/// Sorts by `Key()(item)`. For code off the hot path, where std::sort would cost every includer
/// more time to compile than it could ever save.
template <class T, class Key>
void sort_by(T* items, std::size_t count, Key /*key*/) {
  static_assert(std::is_trivially_copyable_v<T>);
  const auto compare = [](const void* a, const void* b) {
    const auto x = Key()(*static_cast<const T*>(a));
    const auto y = Key()(*static_cast<const T*>(b));
    return x < y ? -1 : static_cast<int>(x > y);
  };
  if (count != 0) {
    std::qsort(items, count, sizeof(T), compare);
  }
}

}  // namespace hvcore::detail
