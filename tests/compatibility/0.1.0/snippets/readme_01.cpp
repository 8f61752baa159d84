#include <cstdio>
#include <vector>

#include <hvcore/hvcore.hpp>

int main() {
  hvcore::spawn(4, [](hvcore::communicator<hvcore::shm_backend>& comm) {
    std::vector<float> weight(1024, static_cast<float>(comm.rank()));
    std::vector<float> bias(32, static_cast<float>(comm.rank()));

    // Ranks may submit named tensors in any order, from any thread.
    auto a = comm.allreduce_async(hvcore::tensor_view(weight.data(), {32, 32}), {.name = "weight"});
    auto b = comm.allreduce_async(hvcore::tensor_view(bias),
                                  {.name = "bias", .op = hvcore::reduce_op::average});
    a.wait();
    b.wait();

    std::printf("rank %d of %d: sum %g, average %g\n", comm.rank(), comm.size(), weight[0],
                bias[0]);
  });
}
