// Telling processes apart, and telling whether they live.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

#include <hvcore/platform/file.hpp>
#include <hvcore/platform/memory.hpp>

namespace hvcore::detail {

inline std::uint64_t random_token() {
  std::uint64_t token = 0;
  if (retry_interrupted([&] { return ::getrandom(&token, sizeof(token), 0); }) < 0) {
    raise_errno("get random bytes");
  }
  return token;
}

/// Tells a forked child from the process that made the detector, without a system call.
class fork_detector {
 public:
  fork_detector() {
    page_.advise(MADV_WIPEONFORK);
    *page_.data() = std::byte{1};
  }

  [[nodiscard]] bool in_child() const { return *page_.data() == std::byte{0}; }

 private:
  mapping page_{1, MAP_PRIVATE | MAP_ANONYMOUS};
};

/// Signs of life: a process locks one byte of a shared file, and the kernel unlocks it when the
/// process ends, however it ends. Unlike a socket, the lock is not inherited by a forked child;
/// unlike a pidfd, it costs no descriptor for each peer. Closing any descriptor of the file
/// releases all of the process's locks on it.
namespace life_sign {

inline struct flock lock_on(int index) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = index;
  lock.l_len = 1;
  return lock;
}

inline void hold(const file_descriptor& file, int index) {
  struct flock lock = lock_on(index);
  if (::fcntl(file.get(), F_SETLK, &lock) != 0) {
    raise_errno("lock shared memory");
  }
}

inline bool is_held(const file_descriptor& file, int index) {
  struct flock lock = lock_on(index);
  // The open-file form of the query also sees the locks of the calling process.
  if (::fcntl(file.get(), F_OFD_GETLK, &lock) != 0) {
    raise_errno("query a lock on shared memory");
  }
  return lock.l_type != F_UNLCK;
}

}  // namespace life_sign

}  // namespace hvcore::detail
