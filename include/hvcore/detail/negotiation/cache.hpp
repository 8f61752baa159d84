// The cache of named calls, which lets a call that recurs be negotiated as one bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <hvcore/detail/support/hash_table.hpp>

namespace hvcore::detail {

/// Gives each remembered call a slot, which is its bit in a control message. Every rank makes the
/// same changes in the same order, so slots mean the same everywhere.
///
/// It evicts by the second-chance (clock) algorithm. A new entry starts as unused, so a stream of
/// one-off names evicts other one-off names before it evicts calls that recur.
class descriptor_cache {
 public:
  using slot = std::uint32_t;
  static constexpr slot absent = ~slot{0};

  explicit descriptor_cache(std::size_t capacity) : capacity_(capacity) {}

  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] std::uint64_t key_at(slot where) const { return entries_[where].key; }

  void prefetch(std::uint64_t key) const { slots_.prefetch(key); }

  /// Returns `absent` if there is no such entry.
  [[nodiscard]] slot find(std::uint64_t key) {
    const cached_call* found = slots_.find(key);
    return found != nullptr ? found->where : absent;
  }

  [[nodiscard]] slot find(std::uint64_t key, std::uint64_t digest) {
    const cached_call* found = slots_.find(key);
    return found != nullptr && found->digest == digest ? found->where : absent;
  }

  void mark_used(slot where) { entries_[where].used = true; }

  void erase(slot where) {
    slots_.erase(entries_[where].key);
    vacant_.push_back(where);
  }

  /// Returns the slot of the new entry, from which another entry may have been evicted. The key
  /// must be new, and the capacity must not be zero.
  [[gnu::cold]] slot insert(std::uint64_t key, std::uint64_t digest) {
    if (vacant_.empty() && entries_.size() < capacity_) {
      vacant_.push_back(entries_.size());
      entries_.push_back({});
    } else if (vacant_.empty()) {
      erase(choose_victim());
    }
    const auto where = static_cast<slot>(vacant_.back());
    vacant_.pop_back();
    entries_[where] = {key, false};
    slots_[key] = {digest, where};
    return where;
  }

 private:
  struct entry {
    std::uint64_t key = 0;
    bool used = false;
  };

  /// The digest is kept here and not in `entries_`, so that find() reads only one table.
  struct cached_call {
    std::uint64_t digest = 0;
    slot where = absent;
  };

  slot choose_victim() {
    while (true) {
      const auto candidate = static_cast<slot>(hand_);
      hand_ = hand_ + 1 == capacity_ ? 0 : hand_ + 1;
      if (!entries_[candidate].used) {
        return candidate;
      }
      entries_[candidate].used = false;
    }
  }

  std::size_t capacity_;
  std::size_t hand_ = 0;
  std::vector<entry> entries_;
  std::vector<std::size_t> vacant_;
  hash_table<cached_call> slots_;
};

}  // namespace hvcore::detail
