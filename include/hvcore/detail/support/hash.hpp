// The hash function of keys, digests and job names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// Calls `visit(word)` for the characters of `text`, up to 8 at a time. Different texts of one
/// size give different words.
template <class Visit>
[[gnu::always_inline]] inline void for_each_word(std::string_view text, Visit visit) {
  const auto load = [&]<class Word>(Word word, std::size_t offset) -> std::uint64_t {
    std::memcpy(&word, text.data() + offset, sizeof(word));
    return word;
  };
  for (; text.size() > sizeof(std::uint64_t); text.remove_prefix(sizeof(std::uint64_t))) {
    visit(load(std::uint64_t{}, 0));
  }
  // The remaining characters are read by two loads, which may overlap.
  std::uint64_t last = 0;
  if (text.size() >= 4) {
    last = load(std::uint32_t{}, 0) << 32 | load(std::uint32_t{}, text.size() - 4);
  } else if (text.size() >= 2) {
    last = load(std::uint16_t{}, 0) << 16 | load(std::uint16_t{}, text.size() - 2);
  } else if (text.size() == 1) {
    last = load(std::uint8_t{}, 0);
  }
  visit(last);
}

/// A 64-bit hash that is the same in every process and build, which std::hash does not promise.
/// Each step is a bijection of the state, so two inputs that differ in one word never collide.
///
/// Do not change it. Ranks find each other by the hash of their job's name, so ranks of different
/// versions would wait for each other instead of reporting the difference.
class hasher {
 public:
  explicit hasher(std::uint64_t seed = 0) : state_(seed + golden_ratio) {}

  hasher& add(std::uint64_t word) {
    state_ = scramble(state_ ^ word) + golden_ratio;
    return *this;
  }

  [[gnu::noinline]] hasher& add(std::string_view text) {
    add(text.size());
    for_each_word(text, [this](std::uint64_t word) { add(word); });
    return *this;
  }

  /// The value is never zero, because tables and messages use zero for "none".
  [[nodiscard]] std::uint64_t value() const { return state_ == 0 ? 1 : state_; }

 private:
  static constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;

  // This multiplies and shifts twice. With one round, a flipped top bit would change the state in a
  // fixed way that the next word could cancel.
  static std::uint64_t scramble(std::uint64_t x) {
    x *= 0xbf58476d1ce4e5b9;
    x ^= x >> 32;
    x *= 0x94d049bb133111eb;
    return x ^ (x >> 29);
  }

  std::uint64_t state_;
};

}  // namespace hvcore::detail
