#pragma once

#include <cuda_runtime.h>
#include <stand_in.hpp>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include <hvcore/detail/os/memory.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace stand_in {

[[noreturn]] void broken_rule(const char* rule);

/// Returns `code`, which becomes the thread's last error.
cudaError_t failed(cudaError_t code);

/// Returns the calling thread's device, and makes a context on it.
int current_device();

/// Whether `process` has ended, and notice_dead_ranks() has been called.
bool is_noticed_dead(int process);

bool is_relaxed();
void pause_briefly();

/// Lets the calling thread, and those it starts, touch GPU memory.
void become_gpu();

/// Whether all of the range lies in one allocation on a GPU.
bool is_gpu_memory(const void* pointer, std::size_t size);

/// Waits for every stream.
void synchronize_device();

class stream {
 public:
  /// Returns null for a handle that is not a stream.
  static std::shared_ptr<stream> find(cudaStream_t handle);

  explicit stream(int device) : device_(device) {}

  [[nodiscard]] int device() const { return device_; }

  /// Queues work and returns its number. The numbers start at 1. It blocks while the stream is
  /// full.
  std::uint64_t push(std::function<void()> work);
  std::uint64_t pushed();

  /// Returns whether the work up to that number is done. Asking makes the stream start on it.
  bool has_reached(std::uint64_t number);
  void wait_for(std::uint64_t number);

  /// Runs on the stream's thread, and returns when the stream is closed and empty.
  void serve();
  void close();

 private:
  struct item {
    std::function<void()> work;
    std::chrono::steady_clock::time_point due;
  };

  static constexpr std::uint64_t capacity = 1024;

  void demand(std::uint64_t number);

  int device_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<item> items_;
  std::uint64_t pushed_ = 0;
  std::uint64_t demanded_ = 0;
  std::uint64_t done_ = 0;
  bool closed_ = false;
};

/// Zeroed memory that other processes can open. It counts those that have it open.
class shareable {
 public:
  explicit shareable(std::size_t size);
  explicit shareable(const cudaIpcMemHandle_t& handle);
  shareable(const shareable&) = delete;
  shareable& operator=(const shareable&) = delete;
  ~shareable();

  [[nodiscard]] cudaIpcMemHandle_t handle() const;
  [[nodiscard]] bool is_open_elsewhere() const { return !imported_ && importers() != 0; }
  [[nodiscard]] std::byte* data() const { return pages_.data() + hvcore::detail::page_size(); }
  [[nodiscard]] std::size_t size() const { return size_ - hvcore::detail::page_size(); }

 private:
  shareable(hvcore::detail::file_descriptor file, bool imported);

  [[nodiscard]] std::atomic<int>& importers() const {
    return *reinterpret_cast<std::atomic<int>*>(pages_.data());
  }

  hvcore::detail::file_descriptor file_;
  bool imported_;
  std::size_t size_;
  hvcore::detail::mapping pages_;
};

}  // namespace stand_in
