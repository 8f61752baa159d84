// A hash table for keys that are hashes already.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// Maps nonzero 64-bit hashes to values, by linear probing. Unlike std::unordered_map it allocates
/// only when it outgrows its largest size so far. Insertion and erasure invalidate pointers.
template <class Value>
class hash_table {
 public:
  [[nodiscard]] std::size_t size() const { return size_; }

  [[nodiscard]] Value* find(std::uint64_t key) {
    entry& found = entries_[position_of(key)];
    return found.key == key ? &found.value : nullptr;
  }

  /// Starts to load what a later look-up of `key` will read.
  void prefetch(std::uint64_t key) const { __builtin_prefetch(&entries_[home_of(key)]); }

  /// Returns the value at `key`, which is value-initialised if the key is new.
  [[gnu::noinline]] Value& operator[](std::uint64_t key) {
    reserve(size_ + 1);
    entry& found = entries_[position_of(key)];
    if (found.key != key) {
      found = {key, Value{}};
      ++size_;
    }
    return found.value;
  }

  [[gnu::noinline]] void erase(std::uint64_t key) {
    std::size_t gap = position_of(key);
    if (entries_[gap].key != key) {
      return;
    }
    // Pull back each later entry of the run whose probe sequence passes through the gap.
    for (std::size_t at = wrap(gap + 1); entries_[at].key != 0; at = wrap(at + 1)) {
      if (wrap(at - home_of(entries_[at].key)) >= wrap(at - gap)) {
        entries_[gap] = entries_[at];
        gap = at;
      }
    }
    entries_[gap].key = 0;
    --size_;
  }

  void clear() {
    for (entry& each : entries_) {
      each.key = 0;
    }
    size_ = 0;
  }

  void reserve(std::size_t count) {
    // The table stays at most a quarter full, since each collision costs a mispredicted branch.
    if (4 * count > entries_.size()) {
      rehash(std::bit_ceil(4 * count));
    }
  }

 private:
  struct entry {
    std::uint64_t key = 0;
    Value value{};
  };

  [[nodiscard]] std::size_t wrap(std::size_t position) const { return position & mask_; }

  // Callers keep flags in the lowest bits of a key.
  [[nodiscard]] std::size_t home_of(std::uint64_t key) const { return wrap(key >> 8); }

  [[nodiscard]] std::size_t position_of(std::uint64_t key) const {
    std::size_t at = home_of(key);
    while (entries_[at].key != 0 && entries_[at].key != key) {
      at = wrap(at + 1);
    }
    return at;
  }

  [[gnu::cold, gnu::noinline]] void rehash(std::size_t capacity) {
    std::vector<entry> old(capacity);
    entries_.swap(old);
    mask_ = capacity - 1;
    for (const entry& each : old) {
      if (each.key != 0) {
        entries_[position_of(each.key)] = each;
      }
    }
  }

  std::vector<entry> entries_ = std::vector<entry>(16);
  std::size_t mask_ = 15;
  std::size_t size_ = 0;
};

}  // namespace hvcore::detail
