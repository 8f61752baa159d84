// The trainer on GPUs: NCCL if each rank has its own, and otherwise CUDA IPC.

#include <hvcore/backends/cuda_ipc.hpp>
#include <hvcore/backends/nccl.hpp>

#include "cuda_network.hpp"
#include "program.hpp"

int main(int argc, char** argv) {
  return fashion::run_program(argc, argv, [](const auto& host, const fashion::job& work) {
    const auto train = [&](auto&& comm) {
      fashion::check(cudaSetDevice(comm.device()));
      fashion::train<fashion::cuda_network>(comm, work);
    };
    using host_backend = typename std::remove_cvref_t<decltype(host)>::backend_type;
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus < host.local_size()) {
      train(hvcore::communicator<hvcore::cuda_ipc_backend>());
    } else {
      train(hvcore::communicator<hvcore::nccl_backend<host_backend>>());
    }
  });
}
