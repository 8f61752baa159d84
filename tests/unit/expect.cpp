// Tests the assertions on which all tests inside ranks rely.

#include "support/expect.hpp"

#include <cstdint>
#include <stdexcept>

#include "support/catch.hpp"

TEST_CASE("expect_equal compares numbers of different types without changing either") {
  using test::expect_equal;
  CHECK_NOTHROW(expect_equal(std::size_t{2}, 2));
  CHECK_NOTHROW(expect_equal(2.0F, 2));
  CHECK_NOTHROW(expect_equal('b', 'a' + 1));
  CHECK_THROWS_AS(expect_equal(2, 2.5), std::logic_error);
  CHECK_THROWS_AS(expect_equal(std::uint8_t{0}, 256), std::logic_error);
  CHECK_THROWS_AS(expect_equal(SIZE_MAX, -1), std::logic_error);
  CHECK_THROWS_AS(expect_equal(true, 2), std::logic_error);
  CHECK_THROWS_AS(expect_equal(0x1p24F, (1 << 24) + 1), std::logic_error);
  CHECK_THROWS_AS(expect_equal(0.1F, 0.1), std::logic_error);
}
