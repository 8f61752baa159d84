// Memory that processes can share.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

#include <hvcore/error.hpp>
#include <hvcore/platform/file.hpp>

namespace hvcore::detail {

inline std::size_t page_size() {
  return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
}

/// Throws resource_error for more bytes than the machine has. The kernel would accept the request
/// and then kill a process to meet it.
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

/// A readable and writable mapping.
class mapping {
 public:
  /// `flags` are mmap's. Without a file they include MAP_ANONYMOUS.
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

  /// A hint, which a kernel may not know.
  void advise(int advice) const { ::madvise(address_, size_, advice); }

 private:
  void* address_;
  std::size_t size_;
};

/// A file in memory that has no name, needs no space in /dev/shm and goes with its last user.
/// Its size is sealed, since shrinking it would give other users SIGBUS.
[[gnu::cold]] inline file_descriptor create_memory_file(std::size_t size) {
  rlimit file_size{};
  if (::getrlimit(RLIMIT_FSIZE, &file_size) == 0 && size > file_size.rlim_cur) {
    // Growing past the limit would raise SIGXFSZ.
    raise<resource_error>({size, " bytes of shared memory are needed, but the file size limit ",
                           "(ulimit -f) is ", file_size.rlim_cur, " bytes"});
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

/// Backs part of a memory file with pages near the calling thread, so that a shortage is an error
/// now and not SIGBUS later.
[[gnu::cold]] inline void reserve_pages(const file_descriptor& file, std::size_t offset,
                                        std::size_t size) {
  // In steps: an interrupted call may undo its work, and a profiler's timer interrupts often.
  constexpr std::size_t step = 1 << 20;
  for (std::size_t done = 0; done < size;) {
    const std::size_t length = size - done < step ? size - done : step;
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
