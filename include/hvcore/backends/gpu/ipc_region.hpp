// GPU memory and events that the ranks of one host open from each other.
//
// An owner may free them only after every rank has closed them, but ranks drop a buffer or a
// communicator whenever they like. So a region that is dropped lingers until all have said so.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <hvcore/backends/gpu/device_link.hpp>

namespace HVCORE_CUDA_NAMESPACE {

class ipc_region {
 public:
  /// Collective. `flags` is a zeroed block of host memory that the ranks share.
  static std::shared_ptr<ipc_region> open(const link_context& context, shared_block flags,
                                          std::size_t size, std::size_t events) {
    lingering().sweep();
    const std::shared_ptr<ipc_region> made(new ipc_region(context, std::move(flags)),
                                           [](ipc_region* dropped) { lingering().adopt(dropped); });
    made->share_memory(context, size);
    for (std::size_t index = 0; index < events; ++index) {
      made->share_event(context.group);
    }
    return made;
  }

  /// After work that cannot end: freeing any GPU memory would then wait for ever.
  static void stop_freeing() { lingering().stop(); }

  [[nodiscard]] std::byte* part(std::size_t rank) const { return parts_[rank]; }

  [[nodiscard]] const unique_event& event(std::size_t index, std::size_t rank) const {
    return events_[index * parts_.size() + rank];
  }

 private:
  class waiting_list {
   public:
    void adopt(ipc_region* region) noexcept {
      const device_scope scope(region->device_);
      cudaEventRecord(region->last_use_.get(), region->stream_.get());
      {
        const std::lock_guard lock(mutex_);
        regions_.emplace_back(region);
      }
      sweep();
    }

    void sweep() {
      const std::lock_guard lock(mutex_);
      if (!stopped_) {
        regions_.remove_if([](const auto& region) { return region->try_to_close(); });
      }
    }

    void stop() {
      const std::lock_guard lock(mutex_);
      stopped_ = true;
    }

   private:
    std::mutex mutex_;
    std::list<std::unique_ptr<ipc_region>> regions_;
    bool stopped_ = false;
  };

  /// Never destroyed, since CUDA may not be called after main().
  static waiting_list& lingering() {
    static waiting_list& list = *new waiting_list;
    return list;
  }

  ipc_region(const link_context& context, shared_block flags)
      : device_(context.device),
        self_(static_cast<std::size_t>(context.group.place().rank)),
        stream_(context.queue.handle()),
        flags_(std::move(flags)),
        parts_(static_cast<std::size_t>(context.group.place().size)) {}

  void share_memory(const link_context& context, std::size_t size) {
    // A smaller allocation would expose others that share its pages.
    constexpr std::size_t page = std::size_t{2} << 20;
    cudaIpcMemHandle_t own{};
    context.group.all_or_none<resource_error>([&] {
      memory_ = allocate_zeros(std::max({size, page, round_up(size, page)}), context.idle_stream);
      check(cudaIpcGetMemHandle(&own, memory_.get()), "export GPU memory");
    });
    parts_[self_] = memory_.get();
    open_others(context.group, own, [&](std::size_t rank, const cudaIpcMemHandle_t& handle) {
      void* opened = nullptr;
      check(cudaIpcOpenMemHandle(&opened, handle, cudaIpcMemLazyEnablePeerAccess),
            "open another rank's GPU memory (ranks must be processes, on GPUs with peer access)");
      parts_[rank] = static_cast<std::byte*>(opened);
    });
  }

  void share_event(const host_group& group) {
    const std::size_t first = events_.size();
    events_.resize(first + parts_.size());
    cudaIpcEventHandle_t own{};
    group.all_or_none<resource_error>([&] {
      events_[first + self_] = make_event(cudaEventInterprocess);
      check(cudaIpcGetEventHandle(&own, events_[first + self_].get()), "export a CUDA event");
    });
    open_others(group, own, [&](std::size_t rank, const cudaIpcEventHandle_t& handle) {
      cudaEvent_t opened = nullptr;
      check(cudaIpcOpenEventHandle(&opened, handle), "open another rank's CUDA event");
      events_[first + rank].reset(opened);
    });
  }

  template <class Handle, class Open>
  void open_others(const host_group& group, const Handle& own, Open open_one) {
    const std::vector<Handle> handles = group.gather(own);
    group.all_or_none<resource_error>([&] {
      for (std::size_t rank = 0; rank < handles.size(); ++rank) {
        if (rank != self_) {
          open_one(rank, handles[rank]);
        }
      }
    });
  }

  [[nodiscard]] std::atomic_ref<int> has_closed(std::size_t rank) const {
    return std::atomic_ref(
        *reinterpret_cast<int*>(flags_.memory.get() + flags_.peer_offsets[rank]));
  }

  /// Closes the others' parts once this rank's work is done with them. Returns whether all have.
  bool try_to_close() {
    const device_scope scope(device_);
    if (has_closed(self_) == 0 && is_complete(cudaEventQuery(last_use_.get()))) {
      close_others();
      has_closed(self_) = 1;
    }
    for (std::size_t rank = 0; rank < parts_.size(); ++rank) {
      if (has_closed(rank) == 0) {
        return false;
      }
    }
    events_.clear();
    memory_.reset();
    return true;
  }

  void close_others() {
    for (std::size_t rank = 0; rank < parts_.size(); ++rank) {
      if (rank != self_ && parts_[rank] != nullptr) {
        cudaIpcCloseMemHandle(parts_[rank]);
      }
    }
    for (std::size_t index = 0; index < events_.size(); ++index) {
      if (index % parts_.size() != self_) {
        events_[index].reset();
      }
    }
  }

  int device_;
  std::size_t self_;
  shared_stream stream_;
  unique_event last_use_ = make_event();
  shared_block flags_;
  plain_memory memory_;
  std::vector<std::byte*> parts_;     // By rank.
  std::vector<unique_event> events_;  // By index, then rank.
};

}  // namespace HVCORE_CUDA_NAMESPACE
