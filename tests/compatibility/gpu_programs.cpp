// The frozen GPU programs, for the CUDA stand-in.
// usage: gpu_programs PROGRAM [ARGUMENT...]

#include "0.1.0/snippets/gpu_01.cpp"
#include "dispatch.hpp"

#define main trainer_main
#include "0.1.0/examples/fashion_mnist/main.cu"
#undef main

#include <algorithm>
#include <vector>

// The snippet leaves the two functions below to its reader. They copy this to the GPU and back.
static std::vector<float> host_gradient(512 * 784);

void backward(float* gradient, cudaStream_t stream) {
  cudaMemcpyAsync(gradient, host_gradient.data(), host_gradient.size() * sizeof(float),
                  cudaMemcpyDefault, stream);
}

void update(const float* gradient, cudaStream_t stream) {
  cudaMemcpyAsync(host_gradient.data(), gradient, host_gradient.size() * sizeof(float),
                  cudaMemcpyDefault, stream);
}

static int run_snippet(int /*argc*/, char** /*argv*/) {
  hvcore::spawn(2, [](hvcore::communicator<hvcore::shm_backend>& comm) {
    std::ranges::fill(host_gradient, static_cast<float>(comm.rank() + 1));
    train();
    return std::ranges::all_of(host_gradient, [](float sum) { return sum == 3; }) ? 0 : 1;
  });
  return 0;
}

int main(int argc, char** argv) {
  return dispatch(argc, argv, {{"trainer", trainer_main}, {"snippet", run_snippet}});
}
