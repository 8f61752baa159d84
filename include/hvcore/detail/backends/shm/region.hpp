// A region is a memory file that every rank maps, with one part of equal size for each rank. The
// communicator's segment is a region, and so is each fusion buffer.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/shm_rendezvous.hpp>
#include <hvcore/detail/os/memory.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail::shm {

/// Lets ranks that are threads of one process share a single mapping of each file. They then see it
/// at the same address, which ThreadSanitizer needs in order to check the protocol. Thread-safe.
class mapping_pool {
 public:
  static std::shared_ptr<mapping_pool> create() {
    // NOLINTNEXTLINE(modernize-make-shared): that takes much longer to compile.
    return std::shared_ptr<mapping_pool>(new mapping_pool);
  }

  /// Returns the mapping of `file`. Throws mismatch_error if the file does not have `size` bytes.
  [[gnu::cold]] std::shared_ptr<mapping> map(const file_descriptor& file, std::size_t size) {
    struct stat status{};
    if (::fstat(file.get(), &status) != 0) {
      raise_errno("inspect shared memory");
    }
    if (static_cast<std::size_t>(status.st_size) != size) {
      raise<mismatch_error>({"shared memory has ", status.st_size, " bytes where ", size,
                             " were expected; build all ranks with the same hvcore"});
    }
    const std::lock_guard lock(mutex_);
    entry* vacant = nullptr;
    for (entry& each : entries_) {
      std::shared_ptr<mapping> live = each.memory.lock();
      if (live && each.inode == status.st_ino) {
        return live;
      }
      vacant = live ? vacant : &each;
    }
    // NOLINTNEXTLINE(modernize-make-shared)
    std::shared_ptr<mapping> made(new mapping(size, MAP_SHARED, file.get()));
    (vacant != nullptr ? *vacant : entries_.emplace_back()) = {status.st_ino, made};
    return made;
  }

 private:
  struct entry {
    ino_t inode = 0;
    std::weak_ptr<mapping> memory;
  };

  std::mutex mutex_;
  std::vector<entry> entries_;
};

struct region {
  file_descriptor file;
  std::shared_ptr<mapping> memory;
  std::size_t part_stride = 0;

  [[nodiscard]] std::byte* part(int rank) const {
    return memory->data() + static_cast<std::size_t>(rank) * part_stride;
  }
};

/// Returns the distance between parts of `size` bytes, where `size` is a whole number of pages. The
/// gaps between parts are never touched, so they take no memory.
///
/// The reduction kernels read the same offset of every part at once. AMD's first-level caches
/// identify a line by a short hash of its page's address, and cannot hold two lines with the same
/// hash. Addresses that are whole megabytes apart often collide, which halves the speed. Large
/// parts are therefore an irregular number of pages more than whole megabytes apart.
inline std::size_t stride_for_parts(std::size_t size) {
  constexpr std::size_t megabyte = 1 << 20;
  constexpr std::size_t stagger = 0x55000;
  return size < megabyte ? size : round_up(round_up(size, megabyte) + stagger, page_size());
}

/// Makes a region with at least `bytes` for each rank. All ranks of the rendezvous must call it.
/// Each rank reserves the pages of its own part, so that they lie near its core, and then calls
/// `prepare(file, own part)`. No rank returns before all have done that.
[[gnu::cold]] inline region make_region(
    rendezvous& group, std::size_t bytes, mapping_pool& pool,
    function_ref<void(const file_descriptor&, std::byte*)> prepare) {
  const auto ranks = static_cast<std::size_t>(group.size());
  check_fits_in_memory(ranks, bytes);
  region made;
  const std::size_t part_size = round_up(bytes == 0 ? 1 : bytes, page_size());
  made.part_stride = stride_for_parts(part_size);
  const std::size_t file_size = (ranks - 1) * made.part_stride + part_size;
  const auto create = [&] { return create_memory_file(file_size); };
  const auto adopt = [&](const file_descriptor& file) {
    made.memory = pool.map(file, file_size);
    reserve_pages(file, static_cast<std::size_t>(group.rank()) * made.part_stride, part_size,
                  ranks);
    prepare(file, made.part(group.rank()));
  };
  made.file = group.share(create, adopt);
  return made;
}

}  // namespace hvcore::detail::shm
