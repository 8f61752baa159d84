#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace hvcore::detail {

/// A 64-bit hash that is the same in every process and build, which std::hash does not promise.
/// Each step is a bijection of the state, so two inputs that differ in one word never collide.
class hasher {
 public:
  explicit hasher(std::uint64_t seed = 0) : state_(seed + golden_ratio) {}

  hasher& add(std::uint64_t word) {
    state_ = scramble(state_ ^ word) + golden_ratio;
    return *this;
  }

  [[gnu::noinline]] hasher& add(std::string_view text) {
    hasher hash = *this;
    hash.add(text.size());
    for (; text.size() > sizeof(std::uint64_t); text.remove_prefix(sizeof(std::uint64_t))) {
      hash.add(load<std::uint64_t>(text.data()));
    }
    return *this = hash.add(pack_short(text));
  }

  /// Never zero, which tables and messages keep for "none".
  [[nodiscard]] std::uint64_t value() const { return state_ == 0 ? 1 : state_; }

 private:
  static constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;

  template <class Word>
  static std::uint64_t load(const char* from) {
    Word word = 0;
    std::memcpy(&word, from, sizeof(word));
    return word;
  }

  /// Every one of up to 8 characters, by loads that may overlap.
  static std::uint64_t pack_short(std::string_view text) {
    const char* const first = text.data();
    const std::size_t size = text.size();
    if (size >= 4) {
      return load<std::uint32_t>(first) << 32 | load<std::uint32_t>(first + size - 4);
    }
    if (size >= 2) {
      return load<std::uint16_t>(first) << 16 | load<std::uint16_t>(first + size - 2);
    }
    return size == 1 ? load<std::uint8_t>(first) : 0;
  }

  // Two rounds of multiply and shift: with one, a flipped top bit would change the state in a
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
