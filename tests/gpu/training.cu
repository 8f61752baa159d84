// Tests the gradient reducer with tensors on the GPU.

#include <cmath>
#include <vector>

#include <hvcore/training.hpp>

#include "gpu/gpu_ranks.hpp"

using namespace test;

TEST_CASE("gradients on the GPU are averaged, clipped, zeroed and sharded") {
  const bool sharded = GENERATE(false, true);
  const auto body = [&](gpu_communicator<>& comm) {
    const gpu_stream stream;
    const gpu_array weight(std::vector(900, static_cast<float>(comm.rank())));
    const gpu_array idle(std::vector(7, 1.0));
    hvcore::gradient_reducer reducer(comm, {{"weight", weight.view()}, {"idle", idle.view()}},
                                     {.max_norm = 15, .sharded = sharded, .stream = stream});
    expect(weight.values() == std::vector(900, 0.0F));

    const std::vector own(900, 1.0F + 2.0F * static_cast<float>(comm.rank()));
    stream.copy(reducer.gradient(0).data(), own.data(), weight.view().size_bytes());
    reducer.mark_ready(0);
    const auto assign = [&](std::size_t index, const auto& value, const auto& gradient) {
      expect(index == 0 && value.size() == (sharded ? 450U : 900U));
      stream.copy(value.data(), gradient.data(), value.size_bytes());
    };
    expect_equal(reducer.step(assign).value_or(0), 60);
    expect(stream.download(weight.view()) == std::vector(900, 0.5F));
    expect(stream.download(reducer.gradient(0).view<float, hvcore::cuda_space>()) ==
           std::vector(900, 0.0F));
    comm.synchronize();
  };
  run_ranks(2, over(GENERATE("nccl", "ipc"), body));
}
