// Defines what <hvcore/detail/support/text.hpp> declares.
#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include <hvcore/detail/support/text.hpp>

namespace hvcore::detail {

[[gnu::noinline]] HVCORE_INLINE void text_piece::append_to(std::string& out) const {
  std::array<char, 32> digits;
  const auto format = [&](auto number) -> std::string_view {
    return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
  };
  std::string_view text;
  switch (form_) {
    case form::terminated:
      text = characters_;
      break;
    case form::view:
      text = view_;
      break;
    case form::signed_integer:
      text = format(signed_);
      break;
    case form::unsigned_integer:
      text = format(unsigned_);
      break;
    case form::real:
      text = format(real_);
      break;
  }
  out += text;
}

[[gnu::noinline]] HVCORE_INLINE void append(std::string& out, text_pieces pieces) {
  for (const text_piece& piece : pieces) {
    piece.append_to(out);
  }
}

[[gnu::noinline]] HVCORE_INLINE std::string concat(text_pieces pieces) {
  std::string out;
  append(out, pieces);
  return out;
}

[[gnu::noinline]] HVCORE_INLINE void append_hex(std::string& out, unsigned char byte) {
  constexpr std::string_view digits = "0123456789abcdef";
  append(out, {digits.substr(byte / 16, 1), digits.substr(byte % 16, 1)});
}

HVCORE_INLINE std::string in_quotes(std::string_view given) {
  constexpr std::size_t longest = 256;
  std::string out = "'";
  for (const char c : given.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      append(out, {"\\x"});
      append_hex(out, byte);
    } else {
      append(out, {std::string_view(&c, 1)});
    }
  }
  append(out, {given.size() > longest ? "'..." : "'"});
  return out;
}

HVCORE_INLINE std::string rank_list(std::span<const int> ranks) {
  constexpr std::size_t most_runs = 16;
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  std::size_t first = 0;
  for (std::size_t runs = 0; first < ranks.size() && runs < most_runs; ++runs) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    append(out, {first == 0 ? "" : ", ", ranks[first]});
    if (last > first) {
      append(out, {"-", ranks[last]});
    }
    first = last + 1;
  }
  if (first < ranks.size()) {
    append(out, {" and ", ranks.size() - first, " more"});
  }
  return out;
}

HVCORE_INLINE std::string seconds_text(double seconds) {
  const auto milliseconds = static_cast<long long>(seconds * 1000);
  return concat({static_cast<double>(milliseconds) / 1000, " s"});
}

}  // namespace hvcore::detail
