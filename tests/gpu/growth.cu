// Tests that a job on GPUs admits a newcomer, and lets a rank leave.

#include <algorithm>
#include <string>
#include <thread>
#include <vector>

#include <hvcore/elastic.hpp>

#include "gpu/gpu_ranks.hpp"
#include "support/growing_job.hpp"

#if defined(HVCORE_WITH_GLOO)
#include "hosts/addresses.hpp"
#endif

using namespace test;

namespace {

/// Counts the steps on the GPU, until the job has had three ranks and has lost one again.
template <class Comm>
void train_while_resizing(Comm comm, int number) {
  const int gpu = comm.device();
  expect_equal(gpu, number % gpu_count());
  ok(cudaSetDevice(gpu));
  const gpu_stream stream;
  int steps = 0;
  int largest_size = 0;
  std::vector<int> total(1000);
  hvcore::elastic_state state;
  state.track("steps", steps);
  state.track("largest size", largest_size);
  state.track("total", hvcore::tensor_view(total));
  const auto train = [&](Comm& current) {
    do {
      for (int& each : total) {
        each = current.rank() == current.size() - 1 ? each + 1 : 0;
      }
      const gpu_array shares(total);
      current.allreduce(shares.view());
      const std::vector<int> sums = shares.values();
      std::ranges::copy(sums, total.begin());
      expect(total == std::vector(1000, ++steps));
      largest_size = std::max(largest_size, current.size());
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      state.commit();
    } while (largest_size <= current.size());
  };
  const auto should_leave = [&] { return number == 0 && largest_size == 3; };
  hvcore::run_elastic(comm, state, train, {.should_leave = should_leave});
  expect(comm.rank() == number - 1 && comm.size() == 2 && comm.device() == gpu);
}

/// `connect(number)` returns the communicator of a process, from its environment.
template <class Connect>
void check_growth(const growing_job::variables& common, Connect connect) {
  struct place {
    [[nodiscard]] int rank() const { return number; }
    static int size() { return 3; }
    static int local_size() { return 3; }
    int number;
  };
  skip_without_gpu();
  growing_job job(common, [&](int number) {
    any_ops::chosen = "nccl";
    let_nccl_share_gpus(place{number});
    train_while_resizing(connect(number), number);
  });
  job.start(2);
  job.add_newcomer({{"LOCAL_RANK", "2"}});
  for (const int number : {0, 1, 2}) {
    CHECK(job.succeeds(number));
    expect_mentions(job.status(number), {" 3\n", number == 0 ? "left\n" : "finished\n"});
  }
}

}  // namespace

TEST_CASE("a job on NCCL admits a newcomer and lets a rank leave, and each keeps its GPU") {
  check_growth({}, [](int /*number*/) { return gpu_communicator<>(quiet); });
}

#if defined(HVCORE_WITH_GLOO)
TEST_CASE("a hierarchy with NCCL inside each host gains a second host") {
  using local = cuda::cuda_backend<hvcore::shm_backend, any_ops>;
  check_growth({{"HVCORE_ADDRESS", free_address()}, {"HVCORE_INTERFACE", "lo"}}, [](int number) {
    return hvcore::communicator(hvcore::hierarchical_backend<local, hvcore::gloo_backend>(
                                    hvcore::gloo_backend(), {.domain = number / 2}),
                                quiet);
  });
}
#endif
