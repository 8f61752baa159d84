#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/backends/gpu/work_queue.hpp>
#include <hvcore/spaces/device.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// The ranks as the host backend connects them.
class host_group {
 public:
  host_group(const device_context& context, std::function<void()> check_peers)
      : context_(context), check_peers_(std::move(check_peers)) {}

  [[nodiscard]] const topology& place() const { return context_.host_properties.place; }
  [[nodiscard]] const backend_properties& properties() const { return context_.host_properties; }
  [[nodiscard]] const config& settings() const { return context_.backend.settings; }
  [[nodiscard]] const watchdog& watch() const { return context_.backend.watch; }
  [[nodiscard]] data_link& link() const { return context_.host; }

  /// Throws if a rank has died or failed. For any thread that may call the backend.
  void check_peers() const { check_peers_(); }

  [[nodiscard]] bool has_lost_a_peer() const {
    try {
      check_peers();
      return false;
    } catch (const error&) {
      return true;
    }
  }

  /// config::chunk_size, if that is set and smaller.
  [[nodiscard]] std::size_t chunk_size(std::size_t most) const {
    return settings().chunk_size != 0 ? std::min(settings().chunk_size, most) : most;
  }

  /// Every rank's `own`. Collective.
  template <class T>
  [[nodiscard]] std::vector<T> gather(const T& own) const {
    return link().gather(own);
  }

  /// Runs `attempt`, which must not communicate. If it throws on any rank, all throw an `Error`.
  template <class Error, class Attempt>
  void all_or_none(Attempt attempt) const {
    std::array<char, 512> problem{};
    try {
      attempt();
    } catch (const error& thrown) {
      std::string_view(thrown.what()).copy(problem.data(), problem.size() - 1);
    }
    int rank = 0;
    for (const auto& each : gather(problem)) {
      if (each.front() != '\0') {
        raise<Error>({"rank ", rank, ": ", each.data()});
      }
      ++rank;
    }
  }

  /// Polls `done`, with stall reports that blame `absent`, the timeout, and an eye on the others.
  template <class Done>
  void await(const Done& done, std::initializer_list<int> absent = {}) const {
    const auto rest = [&](seconds waited) {
      check_peers();
      pause_after(waited);
    };
    watch().wait_until(done, rest, [&] { return std::vector<int>(absent); });
  }

  /// The GPU cannot wake a thread without a delay of its own, so waits poll. Pauses grow with the
  /// wait, which bounds both the processor time spent and the delay added.
  static void pause_after(seconds waited) {
    if (waited < seconds(2e-3)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 32, seconds(2e-3)));
    }
  }

 private:
  device_context context_;
  std::function<void()> check_peers_;
};

/// What a link is built on. All of it outlives the link.
struct link_context {
  const host_group& group;
  work_queue& queue;
  int device;
  cudaStream_t idle_stream;  ///< Never holds anything long.
};

/// The data collectives on GPU memory. Each is queued on the work_queue's stream.
class device_link : public data_link {
 public:
  explicit device_link(const link_context& context)
      : data_link(context.group.place()), context_(context) {}

  /// See `backend_properties`. A launch costs as much as copying some megabytes.
  [[nodiscard]] virtual std::size_t transfer_size() const { return std::size_t{64} << 20; }
  [[nodiscard]] virtual std::size_t pack_size() const { return std::size_t{8} << 20; }

  /// As allocating_backend::allocate(), though it may throw on some ranks only.
  virtual shared_block allocate(std::size_t size) {
    return {.memory = allocate_zeros(std::max<std::size_t>(size, 1), context_.idle_stream)};
  }

  /// Throws if queued work has failed.
  virtual void check_health() {}

  /// Whether work that a failed rank cancels may end here too, as if it had finished.
  [[nodiscard]] virtual bool spreads_cancellation() const { return false; }

  /// The last call. Unless the stream has `drained`, it cancels what it can.
  virtual void close(bool /*drained*/) noexcept {}

 protected:
  [[nodiscard]] const link_context& context() const { return context_; }
  [[nodiscard]] const host_group& group() const { return context_.group; }
  [[nodiscard]] cudaStream_t stream() const { return context_.queue.stream(); }

  /// The part of an alltoall that stays on this rank.
  void copy_own(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives) const {
    copy_async(receives[self()].data(), sends[self()].data(), receives[self()].size(), stream());
  }

 private:
  link_context context_;
};

}  // namespace HVCORE_CUDA_NAMESPACE
