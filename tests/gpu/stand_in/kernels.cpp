// Runs a kernel on the CPU. Blocks run in reverse order, and their threads one after another. If a
// kernel calls __syncthreads(), each of its threads is a coroutine.

#include <ucontext.h>

#include <set>
#include <utility>
#include <vector>

#include "internals.hpp"

namespace {

class block_runner {
 public:
  static block_runner& of_this_stream() {
    thread_local block_runner runner;
    return runner;
  }

  void run(const std::function<void()>& thread) {
    thread_ = &thread;
    start(0);
    if (!fibers_[0].is_waiting) {
      for (threadIdx.x = 1; threadIdx.x < blockDim.x; ++threadIdx.x) {
        thread();
      }
      return;
    }
    for (unsigned index = 1; index < blockDim.x; ++index) {
      start(index);
    }
    while (fibers_[0].is_waiting) {
      for (unsigned index = 0; index < blockDim.x; ++index) {
        resume(index);
      }
    }
  }

  void wait_for_block() {
    if (running_ == nullptr) {
      stand_in::broken_rule(same_barriers);
    }
    running_->is_waiting = true;
    ::swapcontext(&running_->context, &scheduler_);
  }

 private:
  static constexpr const char* same_barriers = "all threads of a block reach each __syncthreads()";
  static constexpr std::size_t stack_size = 256 << 10;

  struct fiber {
    ucontext_t context{};
    std::unique_ptr<hvcore::detail::mapping> stack;
    bool is_waiting = false;
  };

  void start(unsigned index) {
    fiber& made = fibers_[index];
    if (!made.stack) {
      made.stack =
          std::make_unique<hvcore::detail::mapping>(stack_size, MAP_PRIVATE | MAP_ANONYMOUS);
    }
    ::getcontext(&made.context);
    made.context.uc_stack = {.ss_sp = made.stack->data(), .ss_flags = 0, .ss_size = stack_size};
    made.context.uc_link = &scheduler_;
    ::makecontext(&made.context, [] { (*of_this_stream().thread_)(); }, 0);
    made.is_waiting = true;
    resume(index);
  }

  void resume(unsigned index) {
    running_ = &fibers_[index];
    if (!std::exchange(running_->is_waiting, false)) {
      stand_in::broken_rule(same_barriers);
    }
    threadIdx.x = index;
    ::swapcontext(&scheduler_, &running_->context);
    running_ = nullptr;
  }

  const std::function<void()>* thread_ = nullptr;
  std::vector<fiber> fibers_ = std::vector<fiber>(256);
  fiber* running_ = nullptr;
  ucontext_t scheduler_{};
};

/// Marks a kernel as loaded, and returns whether this is its first use on the current device.
bool note_use(const void* kernel) {
  static std::mutex mutex;
  static auto& loaded = *new std::set<std::pair<int, const void*>>;
  const std::lock_guard lock(mutex);
  return loaded.emplace(stand_in::current_device(), kernel).second;
}

}  // namespace

void __syncthreads() {
  block_runner::of_this_stream().wait_for_block();
}

cudaError_t stand_in::load_kernel(const void* kernel) {
  note_use(kernel);
  return cudaSuccess;
}

cudaError_t stand_in::launch(const cudaLaunchConfig_t& config, const void* kernel,
                             std::function<void()> thread) {
  const auto found = stream::find(config.stream);
  if (!found || found->device() != current_device()) {
    return failed(cudaErrorInvalidResourceHandle);
  }
  if (kernel == nullptr || config.gridDim.x == 0 || config.blockDim.x > 256) {
    return failed(cudaErrorInvalidValue);
  }
  ++counted().launches;
  counted().device_wide_waits += note_use(kernel) ? 1 : 0;
  found->push([config, each = std::move(thread)] {
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    for (unsigned block = gridDim.x; block-- > 0;) {
      blockIdx.x = block;
      block_runner::of_this_stream().run(each);
    }
  });
  return cudaSuccess;
}
