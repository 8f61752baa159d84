// Tests how hvcore coexists with MPI and with the application's use of it. MPI can be initialised
// only once in a process, so each scenario needs a run of its own.
// usage: mpiexec -n RANKS mpi_scenarios SCENARIO

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <hvcore/backends/hierarchical.hpp>
#include <hvcore/backends/mpi.hpp>
#include <hvcore/elastic.hpp>
#include <hvcore/hvcore.hpp>

#include "conformance/huge.hpp"
#include "conformance/stalls.hpp"
#include "support/scoped_environment.hpp"

namespace {

using namespace test;
using hvcore::tensor_view;
using communicator = hvcore::communicator<hvcore::mpi_backend>;

/// Initialises and finalizes MPI as an application would. After an exception it does not finalize,
/// since that would wait for the other ranks.
class own_mpi {
 public:
  explicit own_mpi(int level = MPI_THREAD_MULTIPLE) {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, level, &provided);
    expect_equal(provided, level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  }

  own_mpi(const own_mpi&) = delete;
  own_mpi& operator=(const own_mpi&) = delete;

  ~own_mpi() {
    if (std::uncaught_exceptions() == 0) {
      MPI_Finalize();
    }
  }

  int rank = 0;
};

template <class Comm>
void expect_sum(Comm& comm) {
  std::vector<int> values(10'000, 1);
  comm.allreduce_async(tensor_view(values)).wait();
  expect_equal(values.back(), comm.size());
}

void hvcore_owns_mpi() {
  for (int i = 0; i < 2; ++i) {
    communicator comm;
    expect(comm.local_size() == comm.size() && comm.cross_size() == 1);
    expect_sum(comm);
  }
}

void application_owns_mpi() {
  const own_mpi mpi;
  int received = 0;
  MPI_Request wildcard_receive = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &wildcard_receive);
  int next = 0;
  {
    communicator comm;
    expect_sum(comm);
    next = (comm.rank() + 1) % comm.size();
  }
  const int sent = 42;
  MPI_Send(&sent, 1, MPI_INT, next, 1, MPI_COMM_WORLD);
  MPI_Wait(&wildcard_receive, MPI_STATUS_IGNORE);
  expect_equal(received, sent);
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
  expect(handler == MPI_ERRORS_ARE_FATAL);
}

void application_finalizes_first() {
  std::optional<own_mpi> mpi(std::in_place);
  communicator comm;
  expect_sum(comm);
  mpi.reset();
  expect_error<hvcore::usage_error>([&] { comm.barrier(); }, {"MPI was finalized"});
  expect_error<hvcore::usage_error>([] { return communicator(); }, {"cannot be started again"});
}

void borrowed_communicator() {
  const own_mpi mpi;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, mpi.rank % 2, -mpi.rank, &half);
  int rank_in_half = 0;
  MPI_Comm_rank(half, &rank_in_half);
  communicator comm(hvcore::mpi_backend{half});
  MPI_Comm_free(&half);
  expect(comm.rank() == rank_in_half && comm.size() == 2 - mpi.rank % 2);
  expect_sum(comm);
  expect_error<hvcore::usage_error>([] { return communicator(hvcore::mpi_backend{MPI_COMM_NULL}); },
                                    {"MPI_COMM_NULL"});
}

void at_thread_level(int level) {
  const own_mpi mpi(level);
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  communicator comm;
  const std::ptrdiff_t before = threads();
  expect_sum(comm);
  expect_equal(threads() - before, level == MPI_THREAD_MULTIPLE ? 1 : 0);
  auto elsewhere = std::async(std::launch::async, [&] { expect_sum(comm); });
  if (level >= MPI_THREAD_SERIALIZED) {
    elsewhere.get();
  } else {
    expect_error<hvcore::usage_error>([&] { elsewhere.get(); }, {"MPI_THREAD_MULTIPLE"});
  }
  expect_sum(comm);
}

void stalls() {
  const own_mpi mpi;
  const auto connect = [](const hvcore::config& settings) { return communicator(settings); };
  // The cases need a barrier that does not use the communicator under test. This one also shows
  // that the shared-memory backend finds the group that mpiexec started.
  hvcore::communicator<hvcore::shm_backend> side_channel;
  expect_equal(side_channel.rank(), mpi.rank);
  conformance::stall_cases(connect, [&] { side_channel.barrier(); }).run();
}

/// Another thread shuts the communicator down at varying moments, as a preemption handler would.
void shutdown_while_training() {
  std::vector<float> values(50'000);
  for (int trial = 0; trial < 60; ++trial) {
    communicator comm;
    const auto stopper = std::async(std::launch::async, [&] {
      if (comm.rank() == 1) {
        std::this_thread::sleep_for(std::chrono::microseconds(trial * 37));
        comm.shutdown("preempted");
      }
    });
    const auto train = [&] {
      while (true) {
        comm.allreduce(tensor_view(values));
      }
    };
    expect_error<hvcore::error>(train, {"preempted"});
    stopper.wait();
  }
}

void foreign_launcher() {
  const own_mpi mpi;
  const scoped_environment launcher{{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}};
  expect_error<hvcore::usage_error>([] { return communicator(); }, {"but MPI has one rank"});
}

void huge() {
  communicator comm;
  conformance::past_two_to_the_31(comm);
}

/// Rank 1 calls `fail` while the others start a large transfer. The job must end with an error.
void rank_fails(const std::function<void(communicator&)>& fail) {
  communicator comm({.timeout = hvcore::seconds(2)});
  std::vector<float> values(1 << 20);
  if (comm.rank() == 1) {
    fail(comm);
  }
  static_cast<void>(comm.allgather(tensor_view(values)));
}

/// A rank fails in training that would recover on another backend. On MPI the job must end.
void elastic_rank_throws() {
  using hierarchy = hvcore::hierarchical_backend<hvcore::shm_backend, hvcore::mpi_backend>;
  const int rank = communicator().rank();
  hvcore::communicator comm(hierarchy(hvcore::mpi_backend(), {.domain = rank / 2}));
  expect(!comm.can_shrink() && comm.local_size() == 2 - rank / 2);
  std::vector<float> values(1 << 20, 1);
  hvcore::elastic_state state;
  hvcore::run_elastic(comm, state, [&](auto& current) {
    current.allreduce(tensor_view(values));
    expect(values == std::vector<float>(1 << 20, 3));
    if (rank == 1) {
      fail("rank 1 gave up");
    }
    current.allreduce(tensor_view(values));
  });
}

void stop_in_mid_transfer(communicator& comm) {
  std::vector<float> values(1 << 20);
  comm.allgather(tensor_view(values), [](const hvcore::shape&) {
    ::pause();
    return tensor_view<float>();
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, std::function<void()>> scenarios{
      {"hvcore_owns_mpi", hvcore_owns_mpi},
      {"application_owns_mpi", application_owns_mpi},
      {"application_finalizes_first", application_finalizes_first},
      {"borrowed_communicator", borrowed_communicator},
      {"thread_single", [] { at_thread_level(MPI_THREAD_SINGLE); }},
      {"thread_funneled", [] { at_thread_level(MPI_THREAD_FUNNELED); }},
      {"thread_serialized", [] { at_thread_level(MPI_THREAD_SERIALIZED); }},
      {"thread_multiple", [] { at_thread_level(MPI_THREAD_MULTIPLE); }},
      {"stalls", stalls},
      {"shutdown_while_training", shutdown_while_training},
      {"foreign_launcher", foreign_launcher},
      {"huge", huge},
      {"rank_dies", [] { rank_fails([](communicator&) { std::raise(SIGKILL); }); }},
      {"rank_throws", [] { rank_fails([](communicator&) { fail("rank 1 gave up"); }); }},
      {"elastic_rank_throws", elastic_rank_throws},
      {"rank_stops", [] { rank_fails(stop_in_mid_transfer); }},
  };
  expect(argc == 2);
  scenarios.at(argv[1])();
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
