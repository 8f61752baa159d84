// Tests that need the stand-in for CUDA, because they count its calls or make it fail.

#include <stand_in.hpp>

#include <vector>

#include "gpu/gpu_ranks.hpp"

using namespace test;

namespace {

/// Holds a broadcast back until its root next calls the backend, as MPI may.
class deferring_backend : public hvcore::shm_backend {
 public:
  hvcore::backend_properties connect(const hvcore::backend_context& context) {
    const hvcore::backend_properties properties = shm_backend::connect(context);
    rank_ = properties.place.rank;
    return properties;
  }

  void broadcast(hvcore::mutable_bytes data, int root) {
    if (root == rank_) {
      unsent_.assign(data.begin(), data.end());
    } else {
      shm_backend::broadcast(data, root);
    }
  }

  void check_peers() {
    if (std::vector<std::byte> data = std::exchange(unsent_, {}); !data.empty()) {
      shm_backend::broadcast(data, rank_);
    }
  }

 private:
  int rank_ = 0;
  std::vector<std::byte> unsent_;
};

}  // namespace

TEST_CASE("a steady step allocates nothing and never waits for the whole device") {
  const auto body = [](gpu_communicator<>& comm) {
    const gpu_stream stream;
    const gpu_array values(std::vector(40'000, 0.0F));
    const gpu_array gathered(std::vector(80'000, 0.0F));
    const auto step = [&] {
      std::vector<hvcore::request> requests;
      for (std::size_t i = 0; i < 40; ++i) {
        const cuda_view<float> part(values.data() + 1000 * i, 1000);
        requests.push_back(comm.allreduce_async(
            part, {.name = std::to_string(i), .op = hvcore::reduce_op::average, .stream = stream}));
      }
      const int launches_before = stand_in::counted().launches;
      hvcore::wait_all(requests, stream);
      expect(stand_in::counted().launches - launches_before <= 3);
      comm.allreduce(values.view(), {.op = hvcore::reduce_op::adasum,
                                     .compression = hvcore::compression::bfloat16});
      comm.allgather(values.view(), gathered.view(), {.name = "all"});
    };
    step();
    const int allocations = stand_in::counted().allocations;
    for (int steady = 0; steady < 12; ++steady) {
      step();
    }
    expect_equal(stand_in::counted().allocations - allocations, 0);
    expect_equal(stand_in::counted().device_wide_waits.load(), 0);
    expect(stand_in::last_profiler_range() == "hvcore allgather all");
  };
  run_ranks(2, over(GENERATE("nccl", "ipc", "staged"), body,
                    {.background_thread = false, .log_level = hvcore::log_level::error}));
}

TEST_CASE("NCCL starts over a transport that progresses only inside its own calls") {
  run_ranks(3, [](communicator&) {
    const hvcore::communicator<hvcore::nccl_backend<deferring_backend>> comm(
        {.start_timeout = hvcore::seconds(20)});
    expect_equal(comm.device(), comm.rank());
  });
}

TEST_CASE("two NCCL ranks on one GPU are told what to use instead") {
  run_ranks(2, [](communicator&) {
    expect_error<hvcore::error>([] { return hvcore::communicator(hvcore::nccl_backend<>(0)); },
                                {"Duplicate GPU", "cuda_ipc_backend"});
  });
}

TEST_CASE("a rank makes no context on a GPU that is not its own") {
  any_ops::chosen = GENERATE("nccl", "ipc", "staged");
  run_ranks(2, [](communicator& world) {
    {
      gpu_communicator<> comm;
      auto buffer = comm.make_fusion_buffer(1024);
      const auto values = buffer.allocate<float>(16);
      float on_host = 1;
      comm.allreduce_async(hvcore::tensor_view(&on_host, 1)).wait();
      expect_equal(comm.allgather(values).size(), 32);
    }
    expect_equal(stand_in::counted().contexts.load(), 1U << world.rank());
  });
}

TEST_CASE("an old NCCL, or a different one on each rank, is refused on every rank") {
  const auto given = GENERATE(std::pair(21304, "rank 1 has NCCL 2.13.4, but"),
                              std::pair(22705, "2.28.9 and rank 1 has 2.27.5"));
  run_ranks(2, [version = given.first, message = given.second](communicator& world) {
    if (world.rank() == 1) {
      stand_in::set_nccl_version(version);
    }
    expect_error<hvcore::backend_error>(
        [] { return hvcore::communicator<hvcore::nccl_backend<>>(); }, {message});
  });
}

TEST_CASE("an error of NCCL's network aborts it and reaches every rank") {
  run_ranks(2, over("nccl", [](gpu_communicator<>& comm) {
              const gpu_array values(std::vector(1000, 1.0F));
              if (comm.rank() == 1) {
                stand_in::cut_network();
              }
              expect_error<hvcore::error>([&] { comm.allreduce(values.view()); },
                                          {"NCCL cannot", "network error"});
            }));
}

TEST_CASE("CUDA IPC refuses ranks that are threads") {
  run_ranks(1, [](communicator&) {
    const auto body = [](communicator&) {
      const hvcore::communicator<hvcore::cuda_ipc_backend> comm;
    };
    expect_error<hvcore::error>(
        [&] { hvcore::spawn(2, body, {.ranks = hvcore::rank_kind::thread}); },
        {"ranks must be processes"});
  });
}
