// The conversions of float16 and bfloat16, against the definitions of their formats.

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include <hvcore/half.hpp>

#include "support/catch.hpp"

namespace {

/// Computes the value of a bit pattern from the definition of the format.
template <class Half>
double decoded(unsigned bits) {
  constexpr int fraction_bits = std::same_as<Half, hvcore::float16> ? 10 : 7;
  constexpr int bias = (1 << (14 - fraction_bits)) - 1;
  const int exponent = static_cast<int>(bits >> fraction_bits);
  const double fraction = std::ldexp(bits % (1U << fraction_bits), -fraction_bits);
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

}  // namespace

TEMPLATE_TEST_CASE("half types convert every value, and round ties to even", "", hvcore::float16,
                   hvcore::bfloat16) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const unsigned infinite_bits = TestType(infinity).bits();
  REQUIRE(infinite_bits == (std::same_as<TestType, hvcore::float16> ? 0x7c00 : 0x7f80));
  int wrong = 0;
  for (unsigned bits = 0; bits < infinite_bits; ++bits) {
    const auto value = static_cast<float>(decoded<TestType>(bits));
    const auto tie =
        static_cast<float>((decoded<TestType>(bits) + decoded<TestType>(bits + 1)) / 2);
    const bool right =
        static_cast<float>(TestType::from_bits(static_cast<std::uint16_t>(bits))) == value &&
        TestType(value).bits() == bits && TestType(-value).bits() == (bits | 0x8000) &&
        TestType(std::nextafter(tie, 0.0F)).bits() == bits &&
        TestType(tie).bits() == bits + bits % 2 &&
        TestType(std::nextafter(tie, infinity)).bits() == bits + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEMPLATE_TEST_CASE("half types keep every NaN a NaN", "", hvcore::float16, hvcore::bfloat16) {
  for (const std::uint32_t bits : {0x7f80'0001U, 0x7fc0'0000U, 0xffff'ffffU}) {
    CHECK(std::isnan(static_cast<float>(TestType(std::bit_cast<float>(bits)))));
  }
  STATIC_REQUIRE(!std::is_convertible_v<float, TestType>);
  STATIC_REQUIRE(!std::is_convertible_v<TestType, float>);
}
