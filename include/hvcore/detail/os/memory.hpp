// Memory mappings, and the memory files through which processes share them.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

#include <hvcore/detail/os/control_group.hpp>
#include <hvcore/detail/os/file.hpp>
#include <hvcore/error.hpp>

namespace hvcore::detail {

inline std::size_t page_size() {
  return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
}

/// Throws resource_error if the ranks together need more memory than the machine has. The kernel
/// would overcommit such a request, and later kill a process for lack of memory.
[[gnu::cold]] inline void check_fits_in_memory(std::size_t ranks, std::size_t bytes_each) {
  struct sysinfo machine{};
  if (::sysinfo(&machine) != 0) {
    raise_errno("read the size of memory");
  }
  const std::size_t total = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (bytes_each > total / ranks) {
    raise<resource_error>({bytes_each, " bytes are needed for each of ", ranks,
                           " ranks, but the machine has ", total, " bytes of memory"});
  }
}

/// Throws resource_error if `bytes` more would take this process past the limit of its control
/// group. The kernel would kill a process instead of failing the allocation.
[[gnu::cold]] inline void check_fits_in_control_group(const control_groups& limits,
                                                      std::size_t bytes) {
  if (const std::size_t free = limits.free_memory(); bytes > free) {
    raise<resource_error>({bytes, " more bytes are needed, but the memory limit of this process's ",
                           "control group (its container or Slurm job) leaves ", free});
  }
}

/// Owns a readable and writable memory mapping.
class mapping {
 public:
  /// `flags` go to mmap, and must include MAP_ANONYMOUS if there is no file. Throws resource_error.
  [[gnu::cold]] mapping(std::size_t size, int flags, int file = -1)
      : address_(::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0)), size_(size) {
    if (address_ == MAP_FAILED) {
      const int code = errno;
      raise<resource_error>({"cannot map ", size, " bytes: ", system_message(code)});
    }
  }

  mapping(const mapping&) = delete;
  mapping& operator=(const mapping&) = delete;
  ~mapping() { ::munmap(address_, size_); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(address_); }

  /// Passes a hint to madvise. Returns false if the kernel does not know it.
  bool advise(int advice) const {  // NOLINT(*-use-nodiscard)
    return ::madvise(address_, size_, advice) == 0;
  }

 private:
  void* address_;
  std::size_t size_;
};

/// Creates a file in memory. It has no name, needs no space in /dev/shm, and disappears when the
/// last process lets go of it. Its size is sealed, because shrinking it would cause SIGBUS in the
/// processes that have mapped it. Throws resource_error.
[[gnu::cold]] inline file_descriptor create_memory_file(std::size_t size) {
  if (size > file_size_limit()) {
    raise<resource_error>({size, " bytes of shared memory are needed, but the file size limit ",
                           "(ulimit -f) is ", file_size_limit(), " bytes"});
  }
  file_descriptor file(::memfd_create("hvcore", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    const int code = errno;
    raise<resource_error>(
        {"cannot create ", size, " bytes of shared memory: ", system_message(code)});
  }
  return file;
}

/// Allocates the pages of part of a memory file, on the NUMA node of the calling thread. A shortage
/// of memory is then a resource_error here, instead of SIGBUS at the first access. Up to
/// `ranks` processes of one control group may be doing the same meanwhile.
[[gnu::cold]] inline void reserve_pages(const file_descriptor& file, std::size_t offset,
                                        std::size_t size, std::size_t ranks) {
  // The work is done in steps, because an interrupted call may undo all that it did. Under a
  // profiler's timer, one long call might never complete.
  constexpr std::size_t step = 1 << 20;
  const control_groups limits;
  const bool is_tight = limits.free_memory() / ranks < size + step;
  for (std::size_t done = 0; done < size;) {
    const std::size_t length = size - done < step ? size - done : step;
    if (is_tight) {
      check_fits_in_control_group(limits, size - done + (ranks - 1) * length);
    }
    const int code = ::posix_fallocate(file.get(), static_cast<off_t>(offset + done),
                                       static_cast<off_t>(length));
    if (code == 0) {
      done += length;
    } else if (code != EINTR) {
      raise<resource_error>(
          {"cannot reserve ", size, " bytes of shared memory: ", system_message(code)});
    }
  }
}

}  // namespace hvcore::detail
