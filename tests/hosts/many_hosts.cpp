// Tests the collectives end to end on more hosts than send to each other directly.

#include <hvcore/detail/transport/network_pattern.hpp>

#include "conformance/membership.hpp"
#include "conformance/movement.hpp"
#include "hosts/support.hpp"

using namespace test;

TEST_CASE("many hosts exchange rows and reduce while a rank has joined") {
  constexpr int hosts = hvcore::detail::most_direct_members + 1;
  const int size = GENERATE_COPY(hosts + 0, hosts + 2);
  const std::string address = free_address();
  run_processes(size, [&](int rank) {
    hvcore::gloo_backend cross(at_address(address, rank, size));
    const auto check = [](auto comm) {
      conformance::alltoall_with_splits(comm);
      conformance::every_collective_with_a_joined_rank(comm);
      conformance::a_joined_rank_adds_nothing_to_a_sum(comm);
    };
    if (size == hosts) {
      check(hvcore::communicator(std::move(cross)));
    } else {
      check(hvcore::communicator(hierarchy(std::move(cross), {.domain = rank % hosts})));
    }
  });
}
