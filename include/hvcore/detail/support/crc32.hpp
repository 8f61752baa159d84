// The checksum of commit files.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail {

/// Computes the CRC-32 of zlib and gzip. To continue with more bytes, pass the last result.
inline std::uint32_t crc32(std::string_view bytes, std::uint32_t so_far = 0) {
  static_assert(std::endian::native == std::endian::little);
  // Row n holds the effect of a byte that n more bytes follow, so one step can take eight bytes.
  static const auto tables = [] {
    std::array<std::array<std::uint32_t, 256>, 8> rows{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t value = byte;
      for (auto& row : rows) {
        for (int bit = 0; bit < 8; ++bit) {
          value = (value >> 1) ^ ((value & 1) != 0 ? 0xedb88320 : 0);
        }
        row[byte] = value;
      }
    }
    return rows;
  }();
  std::uint32_t state = ~so_far;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    const std::uint64_t word = load_unaligned<std::uint64_t>(bytes_in(bytes).data()) ^ state;
    state = 0;
    for (std::size_t index = 0; index < 8; ++index) {
      state ^= tables[7 - index][(word >> (8 * index)) & 0xff];
    }
  }
  for (const char byte : bytes) {
    state = (state >> 8) ^ tables[0][(state ^ static_cast<unsigned char>(byte)) & 0xff];
  }
  return ~state;
}

}  // namespace hvcore::detail
