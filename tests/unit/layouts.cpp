// Compares strided copies and overlap checks with brute force, on random views of one array.

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include <hvcore/detail/kernels/cpu/overlap.hpp>
#include <hvcore/detail/kernels/cpu/strided.hpp>
#include <hvcore/tensor_view.hpp>

#include "support/catch.hpp"

namespace {

hvcore::tensor_view<int> random_view(std::vector<int>& storage, std::mt19937& random) {
  hvcore::shape extents;
  hvcore::stride_list strides;
  for (auto left = 1 + random() % 3; left != 0; --left) {
    extents.push_back(1 + random() % 4);
    strides.push_back(static_cast<int>(random() % 25) - 12);
  }
  return {&storage[storage.size() / 2 + random() % 20], extents, strides};
}

std::set<const int*> elements_of(const hvcore::tensor_view<int>& view) {
  std::set<const int*> elements;
  for (std::size_t i = 0; i < view.size(); ++i) {
    elements.insert(&view[i]);
  }
  return elements;
}

std::byte* bytes_at(int* element) {
  return reinterpret_cast<std::byte*>(element);
}

}  // namespace

TEST_CASE("views overlap exactly when they share an element") {
  std::vector<int> storage(300);
  std::mt19937 random(1);
  std::array<int, 2> seen{};
  for (int trial = 0; trial < 5000; ++trial) {
    const auto a = random_view(storage, random);
    const auto b = random_view(storage, random);
    const std::set<const int*> in_a = elements_of(a);
    const bool shares =
        std::ranges::any_of(elements_of(b), [&](auto* at) { return in_a.contains(at); });
    ++seen[shares ? 1 : 0];
    REQUIRE(hvcore::detail::overlap(bytes_at(a.data()), layout_of(a), bytes_at(b.data()),
                                    layout_of(b), sizeof(int)) == shares);
    REQUIRE((in_a.size() == a.size() || hvcore::detail::may_repeat_elements(layout_of(a))));
  }
  CHECK(std::min(seen[0], seen[1]) > 500);
}

TEST_CASE("a strided gather copies any range of elements") {
  std::vector<int> storage(300);
  std::iota(storage.begin(), storage.end(), 0);
  std::mt19937 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const auto view = random_view(storage, random);
    const std::size_t first = random() % view.size();
    std::vector<int> copy(1 + random() % (view.size() - first));
    copy_strided(hvcore::detail::copy_direction::gather, bytes_at(view.data()), layout_of(view),
                 sizeof(int), first, copy.size(), bytes_at(copy.data()));
    for (std::size_t i = 0; i < copy.size(); ++i) {
      REQUIRE(copy[i] == view[first + i]);
    }
  }
}
