#include <hvcore/backends/nccl.hpp>

void backward(float* gradient, cudaStream_t stream);  // Your kernels.
void update(const float* gradient, cudaStream_t stream);

void train() {
  const int gpu = hvcore::communicator<hvcore::shm_backend>().local_rank();
  cudaSetDevice(gpu);
  hvcore::communicator comm{hvcore::nccl_backend<>(gpu)};

  cudaStream_t stream = nullptr;
  cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
  void* memory = nullptr;
  cudaMalloc(&memory, 512 * 784 * sizeof(float));
  hvcore::cuda_view<float> gradient(static_cast<float*>(memory), {512, 784});

  backward(gradient.data(), stream);
  hvcore::request request = comm.allreduce_async(gradient, {.name = "w", .stream = stream});
  request.wait(stream);  // The stream waits for the GPU; this thread does not.
  update(gradient.data(), stream);

  comm.synchronize();  // Before trusting the result: throws if any collective failed.
  cudaStreamSynchronize(stream);
}
