// The CPU kernels of compression::int8, which convert between floats and blocks of 8-bit codes.
//
// A block is a scale and then one code for each element. A finite element is its code times the
// scale. The largest finite magnitude of the block has the code 126, which leaves three codes for
// the infinities and NaN. The sign bit of the scale is set if the block holds one of those.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include <hvcore/detail/kernels/cpu/kernel_set.hpp>
#include <hvcore/detail/kernels/cpu/simd.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail::int8 {

inline constexpr std::int32_t largest_code = 126;
inline constexpr std::int32_t infinity_code = 127;
inline constexpr std::int32_t nan_code = -128;

inline constexpr auto magnitude_mask = static_cast<std::int32_t>(float_magnitude_mask);
inline constexpr auto infinity_bits = static_cast<std::int32_t>(float_infinity);
inline constexpr std::int32_t nan_bits = infinity_bits | 0x40'0000;

/// The codes lie in this many 32-bit words. Byte `b` of word `w` belongs to the element
/// `b * block_words + w`, so vectors of any width pack and unpack them with shifts alone.
inline constexpr std::size_t block_words = quantised_block_length / 4;

using float_block = std::array<std::byte, quantised_block_length * sizeof(float)>;

/// Returns the scale for a block, given the bits of its largest finite magnitude.
///
/// The scale is cut to 16 significant bits. Its product with a code is therefore exact and finite,
/// and a fused multiply-add cannot change a sum. It is never subnormal, so it has a reciprocal.
inline float scale_for(std::int32_t largest) {
  constexpr std::int32_t smallest_normal = 0x80'0000;
  const auto bits = std::bit_cast<std::int32_t>(std::bit_cast<float>(largest) / largest_code);
  return std::bit_cast<float>(std::max(bits & ~0xff, smallest_normal));
}

/// Converts one block with vectors of `Lanes` elements.
template <std::size_t Lanes>
struct block_codec {
  using floats = simd<float, Lanes>;
  using integers = simd<std::int32_t, Lanes>;
  using words = simd<std::uint32_t, Lanes>;

  [[gnu::always_inline]] static void quantise(const std::byte* from, std::byte* to) {
    std::int32_t largest = largest_magnitude<false>(from);
    const bool is_finite = largest < infinity_bits;
    if (!is_finite) {
      largest = largest_magnitude<true>(from);
    }
    const float scale = scale_for(largest);
    store_unaligned(to, is_finite ? scale : -scale);
    const float reciprocal = 1 / scale;
    for (std::size_t word = 0; word < block_words; word += Lanes) {
      words packed{};
      for (std::size_t byte = 0; byte < 4; ++byte) {
        integers codes;
        std::memcpy(&codes, from + (byte * block_words + word) * sizeof(float), sizeof(codes));
        encode(codes, reciprocal, is_finite);
        packed = packed >> 8 | reinterpret_cast<words>(codes) << 24;
      }
      std::memcpy(to + sizeof(float) + word * 4, &packed, sizeof(packed));
    }
  }

  /// Writes the values of a block to `to`, or adds them to what is there.
  [[gnu::always_inline]] static void dequantise(const std::byte* from, std::byte* to, bool adds) {
    const auto header = load_unaligned<std::int32_t>(from);
    const auto scale = std::bit_cast<float>(header & magnitude_mask);
    for (std::size_t word = 0; word < block_words; word += Lanes) {
      words packed;
      std::memcpy(&packed, from + sizeof(float) + word * 4, sizeof(packed));
      for (std::size_t byte = 0; byte < 4; ++byte, packed >>= 8) {
        const integers codes = reinterpret_cast<integers>(packed << 24) >> 24;
        floats values = __builtin_convertvector(codes, floats) * scale;
        if (header < 0) [[unlikely]] {
          restore_non_finite(values, codes);
        }
        std::byte* const place = to + (byte * block_words + word) * sizeof(float);
        if (adds) {
          floats total;
          std::memcpy(&total, place, sizeof(total));
          values += total;
        }
        std::memcpy(place, &values, sizeof(values));
      }
    }
  }

 private:
  /// Returns the bits of the largest magnitude. As integers, they have the order of the floats.
  template <bool OnlyFinite>
  [[gnu::always_inline]] static std::int32_t largest_magnitude(const std::byte* from) {
    integers largest{};
    for (std::size_t first = 0; first < quantised_block_length; first += Lanes) {
      integers bits;
      std::memcpy(&bits, from + first * sizeof(float), sizeof(bits));
      bits &= magnitude_mask;
      if constexpr (OnlyFinite) {
        bits &= (bits - infinity_bits) >> 31;
      }
      largest = bits > largest ? bits : largest;
    }
    std::int32_t found = 0;
    for (std::size_t lane = 0; lane < Lanes; ++lane) {
      found = std::max<std::int32_t>(found, largest[lane]);
    }
    return found;
  }

  /// Replaces the bits of floats by their codes. It rounds to nearest, with ties away from zero.
  [[gnu::always_inline]] static void encode(integers& bits, float reciprocal, bool is_finite) {
    const integers sign = bits >> 31;
    const integers magnitude = bits & magnitude_mask;
    const integers finite = (magnitude - infinity_bits) >> 31;
    const floats twice = reinterpret_cast<floats>(magnitude & finite) * (2 * reciprocal);
    integers code = (__builtin_convertvector(twice, integers) + 1) >> 1;
    if (!is_finite) [[unlikely]] {
      // An infinity gets infinity_code, and a NaN gets one more, which is nan_code in 8 bits.
      const integers is_nan = (infinity_bits - magnitude) >> 31;
      code |= ~finite & (infinity_code - is_nan);
    }
    bits = (code ^ sign) - sign;
  }

  [[gnu::always_inline]] static void restore_non_finite(floats& values, const integers& codes) {
    auto bits = reinterpret_cast<integers>(values);
    for (std::size_t lane = 0; lane < Lanes; ++lane) {
      if (codes[lane] == nan_code) {
        bits[lane] = nan_bits;
      } else if (codes[lane] == infinity_code || codes[lane] == -infinity_code) {
        bits[lane] = (bits[lane] & ~magnitude_mask) | infinity_bits;
      }
    }
    values = reinterpret_cast<floats>(bits);
  }
};

struct quantise_kernel {
  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void run(const_bytes floats, std::byte* blocks) {
    float_block padded{};
    for (std::size_t first = 0; first < floats.size(); first += padded.size()) {
      const_bytes block = window(floats, first, padded.size());
      if (block.size() < padded.size()) {
        copy_bytes(padded.data(), block.data(), block.size());
        block = padded;
      }
      block_codec<VectorBytes / sizeof(float)>::quantise(block.data(), blocks);
      blocks += quantised_block_size;
    }
  }
};

struct sum_kernel {
  template <std::size_t VectorBytes>
  [[gnu::always_inline]] static void run(std::span<const std::byte* const> arrays,
                                         mutable_bytes floats) {
    float_block padded{};
    for (std::size_t index = 0; index * padded.size() < floats.size(); ++index) {
      const mutable_bytes block = window(floats, index * padded.size(), padded.size());
      std::byte* const total = block.size() < padded.size() ? padded.data() : block.data();
      for (std::size_t array = 0; array < arrays.size(); ++array) {
        block_codec<VectorBytes / sizeof(float)>::dequantise(
            arrays[array] + index * quantised_block_size, total, array != 0);
      }
      copy_bytes(block.data(), total, block.size());
    }
  }
};

/// The kernels for the best instruction set of this processor.
inline constexpr quantiser kernels{
    [](const std::byte* floats, std::byte* blocks, std::size_t count) {
      run_vectorised<quantise_kernel>(best_instruction_set(),
                                      const_bytes(floats, count * sizeof(float)), blocks);
    },
    [](std::span<const std::byte* const> arrays, std::byte* floats, std::size_t count) {
      run_vectorised<sum_kernel>(best_instruction_set(), arrays,
                                 mutable_bytes(floats, count * sizeof(float)));
    }};

}  // namespace hvcore::detail::int8
