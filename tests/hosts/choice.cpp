// Tests which backend any_backend chooses, and how the engine reaches it.

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include <hvcore/detail/backends/any/choice.hpp>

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

/// Extends a backend as a user might, by counting its exchanges.
template <class Base>
struct exchange_counter : Base {
  void start_exchange(hvcore::const_bytes message) {
    ++*count;
    Base::start_exchange(message);
  }

  std::shared_ptr<std::atomic<int>> count = std::make_shared<std::atomic<int>>(0);
};

/// Connects a default-constructed `Backend`, and returns whether the engine would bypass it.
template <class Backend>
bool is_bypassed() {
  const hvcore::config settings;
  const hvcore::watchdog watch(settings);
  hvcore::detail::transport_for<Backend> outer{Backend()};
  outer.connect({settings, watch});
  hvcore::detail::transport& inner = outer.innermost();
  inner.leave(nullptr);
  return &inner != &outer;
}

/// Runs collectives through the member functions of `Base`, which the engine otherwise bypasses.
template <class Base>
void expect_extension_to_be_called() {
  hvcore::communicator<exchange_counter<Base>> comm;
  const int before = *comm.backend().count;
  std::vector<int> values(100'000, comm.rank() + 1);
  comm.allreduce(hvcore::tensor_view(values));
  expect(values == std::vector(values.size(), 3));
  expect(*comm.backend().count > before);
}

using shm_and_gloo = hvcore::hierarchical_backend<hvcore::shm_backend, hvcore::gloo_backend>;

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

TEST_CASE("without MPI, UCX is preferred to Gloo, and Gloo to oneCCL") {
  using enum backend_kind;
  const auto choice_among = [](std::vector<backend_kind> built, variables extra = {}) {
    const scoped_environment launch{{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}};
    const scoped_environment more(extra);
    return to_string(hvcore::detail::backend_chooser(built).from_environment().kind);
  };
  const std::vector all{shm, gloo, shm_and_gloo, ucx, shm_and_ucx, oneccl};
  CHECK(choice_among(all) == "shm+ucx");
  CHECK(choice_among(all, {{"HOROVOD_CONTROLLER", "gloo"}}) == "shm+gloo");
  CHECK(choice_among(all, {{"HVCORE_BACKEND", "oneCCL"}}) == "oneccl");
  CHECK(choice_among({shm, ucx, shm_and_ucx}, {{"HOROVOD_CONTROLLER", "gloo"}}) == "shm+ucx");
  CHECK(choice_among({shm, gloo, shm_and_gloo, oneccl}) == "shm+gloo");
  CHECK(choice_among({shm, oneccl}) == "oneccl");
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

TEST_CASE("a file without the optional components has an any_backend of its own") {
  using shm_only =
      hvcore::detail::one_of<hvcore::detail::candidate<backend_kind::shm, hvcore::shm_backend>>;
  CHECK(hvcore::any_backend(backend_kind::gloo).choice().kind == backend_kind::gloo);
  expect_error<hvcore::usage_error>([] { return shm_only(backend_kind::gloo); },
                                    {"built with only shm;", "hvcore::gloo"});
}

TEST_CASE("the engine bypasses the forwarding backends, but not a class derived from one") {
  run_processes(1, [](int /*rank*/) {
    expect(is_bypassed<hvcore::any_backend>() && is_bypassed<shm_and_gloo>());
    expect(!is_bypassed<exchange_counter<hvcore::any_backend>>());
  });
  const std::array addresses{free_address(), free_address()};
  run_processes(2, [&](int rank) {
    const auto launch_at = [&](const std::string& address) {
      return scoped_environment{{"HVCORE_RANK", std::to_string(rank)},
                                {"HVCORE_SIZE", "2"},
                                {"HVCORE_JOB", "test"},
                                {"HVCORE_ADDRESS", address}};
    };
    {
      const scoped_environment launch = launch_at(addresses[0]);
      expect_extension_to_be_called<hvcore::any_backend>();
    }
    const scoped_environment launch = launch_at(addresses[1]);
    expect_extension_to_be_called<shm_and_gloo>();
  });
}
