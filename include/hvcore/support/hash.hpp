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

  hasher& add(std::string_view text) {
    add(text.size());
    std::uint64_t word = 0;
    for (; text.size() >= sizeof(word); text.remove_prefix(sizeof(word))) {
      std::memcpy(&word, text.data(), sizeof(word));
      add(word);
    }
    word = 0;
    for (const char c : text) {
      word = word << 8 | static_cast<unsigned char>(c);
    }
    return add(word);
  }

  /// Never zero, which tables and messages keep for "none".
  [[nodiscard]] std::uint64_t value() const { return state_ == 0 ? 1 : state_; }

 private:
  static constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;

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
