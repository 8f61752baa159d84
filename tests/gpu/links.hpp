#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "gpu/support.hpp"
#include "support/ranks.hpp"

namespace test {

using gpu_body = std::function<void(gpu_communicator<>&)>;

/// A rank with a communicator over `link`, whose GPU is current.
inline rank_body over(const std::string& link, const gpu_body& body,
                      const hvcore::config& settings = {}) {
  skip_without_gpu();
  return [=](communicator& world) {
    any_link::chosen = link;
    let_nccl_share_gpus(world.rank(), world.size());
    gpu_communicator<> comm(settings);
    ok(cudaSetDevice(comm.device()));
    comm.allreduce(gpu_array(std::vector<float>(1000)).view());  // NCCL connects at its first call.
    body(comm);
  };
}

/// Holds a stream up until it is opened.
class gate {
 public:
  explicit gate(const gpu_stream& stream) : stream_(stream) {
    const auto wait = [](void* open) { static_cast<std::atomic<bool>*>(open)->wait(false); };
    ok(cudaLaunchHostFunc(stream, wait, &open_));
  }

  gate(const gate&) = delete;
  gate& operator=(const gate&) = delete;

  ~gate() {
    open();
    cudaStreamSynchronize(stream_);
  }

  void open() {
    open_ = true;
    open_.notify_all();
  }

 private:
  cudaStream_t stream_;
  std::atomic<bool> open_ = false;
};

}  // namespace test
