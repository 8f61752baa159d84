#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "internals.hpp"

using hvcore::detail::file_descriptor;
using hvcore::detail::page_size;
using stand_in::failed;
using stand_in::shareable;

namespace {

enum class origin : char { plain, pool, pinned, imported };

struct allocation {
  origin from;
  int device;
  std::size_t size;
  std::shared_ptr<void> pages;  // A `shareable` if it is plain or imported.
};

/// The memory protection key of GPU memory is negative if the processor has no such keys.
int protection_key() {
  static const int key = ::pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return key;
}

void hide_from_host(std::byte* pages, std::size_t size) {
  if (protection_key() >= 0) {
    ::pkey_mprotect(pages, size, PROT_READ | PROT_WRITE, protection_key());
  }
}

class allocation_table {
 public:
  static allocation_table& instance() {
    static allocation_table& table = *new allocation_table;
    return table;
  }

  void* add(std::byte* start, origin from, std::size_t size, std::shared_ptr<void> pages) {
    const std::lock_guard lock(mutex_);
    ++stand_in::counted().allocations;
    all_[start] = {from, stand_in::current_device(), size, std::move(pages)};
    return start;
  }

  /// Finds the allocation that holds the whole range.
  std::optional<allocation> around(const void* pointer, std::size_t size) {
    const std::lock_guard lock(mutex_);
    const auto* const start = static_cast<const std::byte*>(pointer);
    const auto after = all_.upper_bound(start);
    if (after == all_.begin()) {
      return {};
    }
    const auto& [base, found] = *std::prev(after);
    return start + size <= base + found.size ? std::optional(found) : std::nullopt;
  }

  std::shared_ptr<void> take(void* start, origin from) {
    const std::lock_guard lock(mutex_);
    auto node = all_.extract(static_cast<std::byte*>(start));
    if (!node || node.mapped().from != from) {
      stand_in::broken_rule("memory is freed once, by the call that matches its allocation");
    }
    return std::move(node.mapped().pages);
  }

 private:
  std::mutex mutex_;
  std::map<const std::byte*, allocation> all_;
};

allocation_table& table() {
  return allocation_table::instance();
}

constexpr std::size_t capacity = std::size_t{8} << 30;

void fill_with_rubbish(std::byte* start, std::size_t size) {
  std::memset(start, 0x7b, std::min<std::size_t>(size, 1 << 20));
}

/// The memory ends just before a guard page, so that an overrun crashes.
cudaError_t allocate_private(void** pointer, std::size_t size, origin from) {
  if (size > capacity) {
    return failed(cudaErrorMemoryAllocation);
  }
  const std::size_t length = hvcore::detail::round_up(size, page_size());
  auto pages =
      std::make_shared<hvcore::detail::mapping>(length + page_size(), MAP_PRIVATE | MAP_ANONYMOUS);
  std::byte* const start = pages->data() + (length - size) / 256 * 256;
  fill_with_rubbish(start, size);
  ::mprotect(pages->data() + length, page_size(), PROT_NONE);
  if (from == origin::pool) {
    hide_from_host(pages->data(), length);
  }
  *pointer = table().add(start, from, size, pages);
  return cudaSuccess;
}

void* add_shareable(const std::shared_ptr<shareable>& pages, origin from) {
  hide_from_host(pages->data(), pages->size());
  return table().add(pages->data(), from, pages->size(), pages);
}

bool is_pageable(const void* pointer, std::size_t size) {
  if (table().around(pointer, 1) && !table().around(pointer, size)) {
    stand_in::broken_rule("a copy stays within its allocation");
  }
  return !table().around(pointer, 1);
}

file_descriptor open_elsewhere(const cudaIpcMemHandle_t& handle) {
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  file_descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) {
    stand_in::broken_rule("a handle is opened while its exporter still has it");
  }
  return file;
}

thread_local bool is_gpu_thread = false;
struct sigaction earlier_fault_action;

/// A real GPU reports an illegal address where the stand-in's threads get SIGSEGV. A fault of any
/// other thread repeats after this handler has returned, and then gets the earlier action.
void report_illegal_address(int /*signal*/) {
  if (is_gpu_thread) {
    stand_in::broken_rule("work in a stream touches only memory that is still allocated");
  }
  ::sigaction(SIGSEGV, &earlier_fault_action, nullptr);
}

int install_fault_handler() {
  struct sigaction action{};
  action.sa_handler = report_illegal_address;
  return ::sigaction(SIGSEGV, &action, &earlier_fault_action);
}

}  // namespace

namespace stand_in {

void become_gpu() {
  [[maybe_unused]] static const int installed = install_fault_handler();
  is_gpu_thread = true;
  if (protection_key() >= 0) {
    ::pkey_set(protection_key(), 0);
  }
}

bool is_gpu_memory(const void* pointer, std::size_t size) {
  const std::optional<allocation> found = table().around(pointer, size);
  return found && found->from != origin::pinned;
}

shareable::shareable(std::size_t size)
    : shareable(hvcore::detail::create_memory_file(page_size() + size), false) {}

shareable::shareable(const cudaIpcMemHandle_t& handle) : shareable(open_elsewhere(handle), true) {}

shareable::shareable(file_descriptor file, bool imported)
    : file_(std::move(file)),
      imported_(imported),
      size_(static_cast<std::size_t>(::lseek(file_.get(), 0, SEEK_END))),
      pages_(size_, MAP_SHARED, file_.get()) {
  importers() += imported_ ? 1 : 0;
}

shareable::~shareable() {
  importers() -= imported_ ? 1 : 0;
}

cudaIpcMemHandle_t shareable::handle() const {
  return {::getpid(), file_.get()};
}

}  // namespace stand_in

cudaError_t cudaMalloc(void** pointer, std::size_t size) {
  if (size > capacity) {
    return failed(cudaErrorMemoryAllocation);
  }
  const auto pages = std::make_shared<shareable>(size);
  fill_with_rubbish(pages->data(), size);
  *pointer = add_shareable(pages, origin::plain);
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** pointer, std::size_t size, cudaStream_t /*stream*/) {
  return allocate_private(pointer, size, origin::pool);
}

cudaError_t cudaMallocHost(void** pointer, std::size_t size) {
  return allocate_private(pointer, size, origin::pinned);
}

cudaError_t cudaFree(void* pointer) {
  stand_in::synchronize_device();
  if (std::static_pointer_cast<shareable>(table().take(pointer, origin::plain))
          ->is_open_elsewhere()) {
    stand_in::broken_rule("importers close memory before its owner frees it");
  }
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  const auto found = stand_in::stream::find(stream);
  if (!found) {
    stand_in::broken_rule("memory is freed on a stream that exists");
  }
  found->push([pointer] { table().take(pointer, origin::pool); });
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  stand_in::synchronize_device();
  table().take(pointer, origin::pinned);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::optional<allocation> found = table().around(pointer, 1);
  *attributes = {cudaMemoryTypeUnregistered, -2};
  if (found) {
    *attributes = {found->from == origin::pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
                   found->device};
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t size, cudaStream_t stream) {
  stand_in::stream::find(stream)->push([=] { std::memset(to, value, size); });
  return cudaSuccess;
}

/// As in CUDA, pageable memory has been read or written when this returns. A copy between other
/// kinds of memory is only queued.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const auto found = stand_in::stream::find(stream);
  const auto* const bytes = static_cast<const std::byte*>(from);
  const std::uint64_t number = is_pageable(from, size)
                                   ? found->push([to, kept = std::vector(bytes, bytes + size)] {
                                       std::ranges::copy(kept, static_cast<std::byte*>(to));
                                     })
                                   : found->push([=] { std::memcpy(to, from, size); });
  if (is_pageable(to, size)) {
    found->wait_for(number);
  }
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  const std::optional<allocation> found = table().around(pointer, 1);
  if (!found || found->from != origin::plain || !table().around(pointer, found->size)) {
    return failed(cudaErrorInvalidValue);
  }
  *handle = static_cast<shareable*>(found->pages.get())->handle();
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  if (handle.process == ::getpid() || flags != cudaIpcMemLazyEnablePeerAccess) {
    return failed(cudaErrorInvalidValue);
  }
  *pointer = add_shareable(std::make_shared<shareable>(handle), origin::imported);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  table().take(pointer, origin::imported);
  return cudaSuccess;
}
