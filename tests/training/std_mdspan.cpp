// Tests <hvcore/interop/mdspan.hpp> with the standard library's own std::mdspan. That needs C++23
// and libc++, and the test framework is built with neither, so this is a program of its own.

#include <array>
#include <cstdio>
#include <exception>
#include <mdspan>
#include <type_traits>

#include <hvcore/interop/mdspan.hpp>

#include "support/expect.hpp"

namespace {

using hvcore::view_of;
using test::expect;
using test::expect_equal;

using matrix = std::extents<int, 2, std::dynamic_extent>;

/// Checks that the view has the span's elements, in row-major order and at the same addresses.
template <class Span>
void expect_same_elements(const Span& span) {
  const auto view = view_of(span);
  expect(view.extents() == hvcore::shape{span.extent(0), span.extent(1)});
  for (int row = 0; row < span.extent(0); ++row) {
    for (int column = 0; column < span.extent(1); ++column) {
      expect(&view[row * span.extent(1) + column] == &span[row, column]);
    }
  }
}

void check_layouts() {
  std::array<int, 16> values{};
  const std::mdspan<int, matrix> by_rows(values.data(), 3);
  const std::mdspan<const int, matrix, std::layout_left> by_columns(values.data(), 3);
  const std::mdspan padded(values.data(), std::layout_stride::mapping(matrix(3), std::array{8, 2}));
  expect_same_elements(by_rows);
  expect_same_elements(by_columns);
  expect_same_elements(padded);
  expect(view_of(by_rows).is_contiguous() && !view_of(by_columns).is_contiguous());
  static_assert(std::is_same_v<decltype(view_of(by_columns)), hvcore::tensor_view<const int>>);

  const auto scalar = view_of(std::mdspan<int, std::extents<int>>(&values[5]));
  expect(scalar.size() == 1 && scalar.data() == &values[5]);
  expect_equal(view_of(std::mdspan<int, matrix>(nullptr, 0)).size(), 0);
}

}  // namespace

int main() try { check_layouts(); } catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
