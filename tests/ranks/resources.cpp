// Tests what happens when one rank runs out of threads, memory or file descriptors.

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <new>
#include <vector>

#include <hvcore/detail/os/child_process.hpp>

#include "support/log_capture.hpp"
#include "support/ranks.hpp"
#include "support/scarce_descriptors.hpp"

using namespace test;
using hvcore::tensor_view;

// The sanitizers need address space and file descriptors of their own, and fail without them.
#if !defined(HVCORE_TEST_SANITIZED)

namespace {

/// Lets this process map only `headroom` bytes more than it has.
void limit_address_space(std::size_t headroom) {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit limit{pages * hvcore::detail::page_size() + headroom, RLIM_INFINITY};
  expect(::setrlimit(RLIMIT_AS, &limit) == 0);
}

}  // namespace

TEST_CASE("a rank that cannot start its progress thread ends the communicator") {
  run_ranks(2, [](communicator& comm) {
    int value = 1;
    const auto start = [&] { comm.allreduce_async(tensor_view(&value, {})).wait(); };
    if (comm.rank() == 0) {
      expect_error<hvcore::peer_error>(start, {"rank 1 failed", "cannot start a thread"});
      return;
    }
    pthread_attr_t huge_stack;
    expect(::pthread_attr_init(&huge_stack) == 0);
    expect(::pthread_attr_setstacksize(&huge_stack, std::size_t{1} << 30) == 0);
    expect(::pthread_setattr_default_np(&huge_stack) == 0);
    limit_address_space(16 << 20);
    expect_error<hvcore::backend_error>(start, {"allreduce", "cannot start a thread"});
    expect_error<hvcore::backend_error>([&] { comm.allreduce(tensor_view(&value, {})); });
  });
}

TEST_CASE("a rank without memory for its result fails alone") {
  const bool gathers = GENERATE(false, true);
  run_ranks(3, [&](communicator& comm) {
    const std::vector<int> own(24 << 20, comm.rank() + 1);
    const auto call = [&] {
      return gathers ? comm.allgather(tensor_view(own)) : comm.alltoall(tensor_view(own)).values;
    };
    if (comm.rank() == 1) {
      limit_address_space(2 << 20);
      expect_error<std::bad_alloc>(call);
    } else {
      const hvcore::tensor<int> all = call();
      for (std::size_t index = 0; index < all.size(); index += 4096) {
        expect_equal(all.data()[index], index / (all.size() / 3) + 1);
      }
    }
    comm.barrier();
  });
}

TEST_CASE("the rank that cannot map a fusion buffer is named") {
  const int poor = GENERATE(0, 2);
  run_ranks(3, [&](communicator& comm) {
    if (comm.rank() == poor) {
      limit_address_space(2 << 20);
    }
    const auto problem =
        expect_error<hvcore::resource_error>([&] { return comm.make_fusion_buffer(8 << 20); });
    expect(
        std::string(problem.what()).starts_with("rank " + std::to_string(poor) + ": cannot map"));
    comm.barrier();
  });
}

TEST_CASE("a dead rank is told from one that has left, although all have the same process id") {
  const std::string job = own_job();
  const auto run_rank = [&](int rank) {
    expect_equal(::getpid(), 1);
    log_capture log;
    communicator comm(hvcore::shm_backend({rank, 3, job}),
                      {.start_timeout = hvcore::seconds(30), .log = log.sink()});
    comm.barrier();
    if (rank == 2) {
      std::_Exit(0);
    }
    // Rank 0 would log a stall if it waited for rank 2.
    return rank == 1 || (comm.shrink().size() == 1 && log.lines().empty());
  };
  // A child_process would end at once in the new namespace, where it cannot see its parent.
  const auto in_container = [&](int rank) {
    expect(::unshare(CLONE_NEWUSER | CLONE_NEWPID) == 0);
    if (::fork() == 0) {
      std::_Exit(run_rank(rank) ? 0 : 1);
    }
    int status = -1;
    expect(::wait(&status) > 0 && status == 0);
  };
  run_ranks(3, [&](communicator& outer) { in_container(outer.rank()); });
}

TEST_CASE("a set-up call without file descriptors fails on all ranks, and can be repeated") {
  const int poor = GENERATE(0, 1);
  run_ranks(3, [&](communicator& comm) {
    expect_set_up_to_survive(comm, poor, [&] { return comm.split(0); });
    expect_set_up_to_survive(comm, poor, [&] { return comm.make_fusion_buffer(4096); });
  });
}

#endif

TEST_CASE("a result with more rows than a size can count is a usage error") {
  run_ranks(3, [](communicator& comm) {
    const tensor_view<char> empty_rows(nullptr, {PTRDIFF_MAX, 0});
    expect_error<hvcore::usage_error>([&] { return comm.allgather(empty_rows); },
                                      {"allgather", "larger than any memory"});
    comm.barrier();
  });
}

TEST_CASE("a rank that exits with an error does not wait for its requests", "[sleeps]") {
  const std::string job = own_job();
  hvcore::detail::child_process leaver([&] {
    static communicator comm(hvcore::shm_backend({1, 2, job}));
    static std::vector<hvcore::request> pending;
    pending.push_back(comm.barrier_async({.name = "only on rank 1"}));
    std::exit(1);  // NOLINT(concurrency-mt-unsafe)
    return 0;
  });
  communicator comm(hvcore::shm_backend({0, 2, job}), {.timeout = hvcore::seconds(60)});
  CHECK_NOTHROW(expect_error<hvcore::peer_error>([&] { comm.barrier(); },
                                                 {"'only on rank 1'", "exiting with an error"}));
}

TEST_CASE("the reports of a subgroup name the ranks of the world", "[sleeps]") {
  const auto body = [](communicator& comm) {
    communicator pair = comm.subgroup({0, 2});
    if (pair) {
      std::vector<int> values(1 + pair.rank());
      expect_error<hvcore::mismatch_error>([&] { pair.allreduce(tensor_view(values)); },
                                           {"[in the subgroup of world ranks 0, 2]"});
      communicator swapped = pair.split(0, -pair.rank());
      expect_error<hvcore::timeout_error>(
          [&] { swapped.barrier({.name = comm.rank() == 0 ? "a" : "b"}); },
          {"submitted by rank 1 (world rank 0), missing on rank 0 (world rank 2)",
           "[in the subgroup of world ranks 2, 0]"});
    }
  };
  run_ranks(3, body, {.timeout = hvcore::seconds(1)});
}
