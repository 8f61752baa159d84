// The trainer on GPUs: NCCL if each rank has its own, and otherwise CUDA IPC.

#include <hvcore/backends/cuda_ipc.hpp>
#include <hvcore/backends/nccl.hpp>

#include "cuda_network.hpp"
#include "program.hpp"

int main(int argc, char** argv) {
  return fashion::run_program(argc, argv, [](const auto& host, const fashion::job& work) {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
      throw std::runtime_error("cannot find a GPU");
    }
    const int gpu = host.local_rank() % gpus;
    fashion::check(cudaSetDevice(gpu));

    using host_backend = typename std::remove_cvref_t<decltype(host)>::backend_type;
    if (gpus < host.local_size()) {
      hvcore::communicator comm{hvcore::cuda_ipc_backend(gpu)};
      fashion::train<fashion::cuda_network>(comm, work);
    } else {
      hvcore::communicator comm{hvcore::nccl_backend<host_backend>(gpu)};
      fashion::train<fashion::cuda_network>(comm, work);
    }
  });
}
