// Escapes a user's text for the timeline, which is JSON.
#pragma once

#include <cstddef>
#include <string_view>

#include <hvcore/detail/support/text.hpp>

namespace hvcore::detail {

/// Returns the length of the well-formed multi-byte UTF-8 sequence that starts `given`, or 0.
inline std::size_t utf8_sequence_length(std::string_view given) {
  const auto byte = [&](std::size_t index) {
    return index < given.size() ? static_cast<unsigned char>(given[index]) : 0U;
  };
  const unsigned lead = byte(0);
  if (lead < 0xc2 || lead > 0xf4) {
    return 0;
  }
  const bool overlong = (lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xf0 && byte(1) < 0x90);
  const bool no_character = (lead == 0xed && byte(1) > 0x9f) || (lead == 0xf4 && byte(1) > 0x8f);
  const std::size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  for (std::size_t index = 1; index < length; ++index) {
    if ((byte(index) & 0xc0) != 0x80) {
      return 0;
    }
  }
  return overlong || no_character ? 0 : length;
}

/// Appends any bytes as a JSON string. A byte that is not valid UTF-8 is read as Latin-1.
[[gnu::cold]] inline void append_json_string(std::string& out, std::string_view given) {
  append(out, {"\""});
  while (!given.empty()) {
    const auto byte = static_cast<unsigned char>(given.front());
    const bool is_plain = byte >= 0x20 && byte < 0x7f && byte != '"' && byte != '\\';
    const std::size_t length = is_plain ? 1 : utf8_sequence_length(given);
    if (length != 0) {
      append(out, {given.substr(0, length)});
    } else {
      append(out, {"\\u00"});
      append_hex(out, byte);
    }
    given.remove_prefix(length != 0 ? length : 1);
  }
  append(out, {"\""});
}

}  // namespace hvcore::detail
