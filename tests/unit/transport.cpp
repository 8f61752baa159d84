// The layer between the engine and a backend.

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/transport/segment_walker.hpp>
#include <hvcore/detail/transport/transport.hpp>

#include "support/catch.hpp"
#include "support/expect.hpp"

namespace {

// NOLINTBEGIN(readability-convert-member-functions-to-static)
/// A backend of one rank that claims to reduce segments, but has no member that does.
struct backend_without_reductions {
  hvcore::backend_properties connect(const hvcore::backend_context& /*context*/) { return {}; }
  void start_exchange(hvcore::const_bytes /*message*/) {}
  hvcore::exchange_result poll_exchange() { return {}; }
  bool exchange_requested() { return false; }
  void idle(hvcore::seconds /*limit*/) {}
  void interrupt() {}
  std::vector<int> absent_ranks() { return {}; }
  void alltoall(std::span<const hvcore::const_bytes> /*sends*/,
                std::span<const hvcore::mutable_bytes> /*receives*/, std::size_t /*largest*/) {}
  void leave(const hvcore::failure* /*cause*/) {}
  [[nodiscard]] bool reduces_segments() const { return true; }
};
// NOLINTEND(readability-convert-member-functions-to-static)

/// The same mistake, in a direct implementation of the interface such as a GPU backend has.
struct ops_without_reductions final : hvcore::detail::collective_ops {
  void alltoall(std::span<const hvcore::const_bytes> /*sends*/,
                std::span<const hvcore::mutable_bytes> /*receives*/,
                std::size_t /*largest*/) override {}
  void broadcast(hvcore::mutable_bytes /*data*/, int /*root*/) override {}
  void allgather(hvcore::const_bytes /*input*/, std::byte* /*output*/,
                 std::span<const std::size_t> /*offsets*/) override {}
  [[nodiscard]] bool reduces_segments() const override { return true; }
};

/// A user's wrapper, whose check_peers() compiles only if `Inner` has one.
template <class Inner>
struct wrapper : Inner {
  void check_peers() { Inner::check_peers(); }
};

void expect_reductions_to_throw(hvcore::detail::collective_ops& ops) {
  using hvcore::backend_error;
  REQUIRE(ops.reduces_segments());
  test::expect_error<backend_error>([&] { ops.allreduce({}, {}); }, {"allreduce()"});
  test::expect_error<backend_error>([&] { ops.reducescatter({}, {}, nullptr); },
                                    {"reducescatter()"});
  test::expect_error<backend_error>(
      [&] {
        ops.reduce_array(nullptr, nullptr, 0, hvcore::element_type::int32, hvcore::reduce_op::sum,
                         hvcore::all_ranks);
      },
      {"reduce_array()"});
}

}  // namespace

TEST_CASE("a reduction that is not implemented throws instead of leaving the data unreduced") {
  ops_without_reductions direct;
  expect_reductions_to_throw(direct);
  hvcore::detail::transport_for<backend_without_reductions> wrapped({});
  expect_reductions_to_throw(wrapped);
}

TEST_CASE("a backend that stands alone need not compile the operations of a nested one") {
  hvcore::detail::transport_for<wrapper<backend_without_reductions>> alone({});
  test::expect_error<hvcore::backend_error>([&] { alone.check_peers(); }, {"check_peers()"});
}

TEST_CASE("the segment walker visits each element of a range once, in order") {
  const std::array<hvcore::segment, 6> segments{
      {{.count = 0}, {.count = 3}, {.count = 0}, {.count = 1}, {.count = 5}, {.count = 0}}};
  using element = std::array<std::size_t, 2>;  // The index of a segment, and an offset in it.
  std::vector<element> all;
  for (std::size_t index = 0; index < segments.size(); ++index) {
    for (std::size_t offset = 0; offset < segments[index].count; ++offset) {
      all.push_back({index, offset});
    }
  }
  hvcore::detail::segment_walker walker;
  walker.assign(segments);
  REQUIRE(walker.size() == all.size());
  for (std::size_t first = 0; first <= all.size() + 1; ++first) {
    for (std::size_t count = 0; count <= all.size() + 1; ++count) {
      const std::span wanted = hvcore::detail::window(std::span(all), first, count);
      std::vector<element> visited;
      walker.for_each_run(first, count, [&](const hvcore::detail::segment_run& run) {
        REQUIRE(run.position == visited.size());
        for (std::size_t i = 0; i < run.count; ++i) {
          visited.push_back(
              {static_cast<std::size_t>(&run.from - segments.data()), run.offset + i});
        }
        REQUIRE(run.remaining == wanted.size() - visited.size());
      });
      REQUIRE(visited == std::vector(wanted.begin(), wanted.end()));
    }
  }
}
