// What any_backend picks.

#include <array>
#include <string>

#include "hosts/support.hpp"
#include "support/scoped_environment.hpp"

using namespace test;
using hvcore::backend_kind;

namespace {

using variables = std::initializer_list<std::pair<const char*, std::string>>;

hvcore::backend_choice choice_with_all_built(variables launch) {
  constexpr std::array all{backend_kind::shm, backend_kind::mpi, backend_kind::gloo,
                           backend_kind::shm_and_mpi, backend_kind::shm_and_gloo};
  const scoped_environment set(launch);
  return hvcore::detail::backend_chooser(all).from_environment();
}

}  // namespace

TEST_CASE("the backend follows from the launch") {
  const auto expect_choice = [](backend_kind kind, std::string_view reason, variables launch) {
    const hvcore::backend_choice made = choice_with_all_built(launch);
    CHECK(to_string(made.kind) == to_string(kind));
    expect_mentions(made.reason, {reason});
  };
  expect_choice(backend_kind::shm, "one rank", {});
  expect_choice(backend_kind::shm, "one host",
                {{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "4"}});
  expect_choice(backend_kind::shm_and_gloo, "LOCAL_WORLD_SIZE is 2",
                {{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}});
  expect_choice(backend_kind::shm_and_mpi, "several hosts",
                {{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "1"}});
  expect_choice(backend_kind::shm_and_gloo, "SLURM_STEP_NUM_NODES is 2",
                {{"SLURM_PROCID", "0"},
                 {"SLURM_NTASKS", "2"},
                 {"SLURM_STEP_ID", "0"},
                 {"SLURM_STEP_NUM_NODES", "2"}});
  expect_choice(backend_kind::shm_and_gloo, "HVCORE_RENDEZVOUS_DIR is set",
                {{"HVCORE_RANK", "0"}, {"HVCORE_SIZE", "2"}, {"HVCORE_RENDEZVOUS_DIR", "d"}});
  expect_choice(backend_kind::gloo, "HVCORE_BACKEND", {{"HVCORE_BACKEND", " Gloo\r"}});
}

TEST_CASE("a backend that is unknown or was not built is refused") {
  expect_error<hvcore::usage_error>(
      [] { return choice_with_all_built({{"HVCORE_BACKEND", "glue"}}); }, {"glue", "shm+gloo"});
  expect_error<hvcore::usage_error>([] { return hvcore::any_backend(backend_kind::mpi); },
                                    {"built with only", "hvcore::mpi"});
}

TEST_CASE("any_backend runs what it picked, and says so") {
  const std::string address = free_address();
  run_processes(2, [&](int rank) {
    const scoped_environment launch{{"HVCORE_RANK", std::to_string(rank)},
                                    {"HVCORE_SIZE", "2"},
                                    {"HVCORE_JOB", "test"},
                                    {"HVCORE_ADDRESS", address}};
    hvcore::communicator<hvcore::any_backend> comm;
    expect(comm.backend().choice().kind == backend_kind::shm_and_gloo && comm.can_shrink());
    expect_to_work(comm);
    hvcore::communicator chosen{hvcore::any_backend(backend_kind::shm)};
    expect(chosen.backend().choice().kind == backend_kind::shm);
    expect_to_work(chosen);
  });
}
