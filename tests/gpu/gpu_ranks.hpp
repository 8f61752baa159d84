// Runs a test on ranks that have a GPU communicator, and lets it hold a stream up.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "gpu/support.hpp"
#include "support/ranks.hpp"

namespace test {

using gpu_body = std::function<void(gpu_communicator<>&)>;

/// Returns a rank that runs `body` on a communicator over `ops`, which any_ops lists. The rank's
/// GPU is current meanwhile.
inline rank_body over(const std::string& ops, const gpu_body& body,
                      const hvcore::config& settings = {}) {
  skip_without_gpu();
  return [=](communicator& world) {
    any_ops::chosen = ops;
    let_nccl_share_gpus(world.rank(), world.size());
    gpu_communicator<> comm(settings);
    ok(cudaSetDevice(comm.device()));
    comm.allreduce(gpu_array(std::vector<float>(1000)).view());  // NCCL connects at its first call.
    body(comm);
  };
}

/// Blocks the work that is queued on a stream after it, until open() or the destructor is called.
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
