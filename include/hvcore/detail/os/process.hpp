// The identity and the liveness of processes.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

#include <hvcore/detail/os/file.hpp>
#include <hvcore/detail/os/memory.hpp>

namespace hvcore::detail {

/// Returns a random number from the kernel, so that forked processes get different ones.
inline std::uint64_t random_token() {
  std::uint64_t token = 0;
  if (retry_interrupted([&] { return ::getrandom(&token, sizeof(token), 0); }) < 0) {
    raise_errno("get random bytes");
  }
  return token;
}

/// Identifies a process on its host. Its id alone does not, because the containers of one pod may
/// each number their processes from 1.
struct process_identity {
  static process_identity own() {
    struct stat numbering{};
    ::stat("/proc/self/ns/pid", &numbering);
    return {::getpid(), numbering.st_ino};
  }

  pid_t pid;
  ino_t pid_namespace;  ///< It is 0 if /proc is not mounted.

  friend bool operator==(const process_identity&, const process_identity&) = default;
};

/// Tells a forked child from the process that made the detector, without a system call. It marks
/// a page that the kernel fills with zeros in every child.
class fork_detector {
 public:
  fork_detector() {
    // gVisor does not know this advice. A zero byte then makes in_child() compare process ids.
    *page_.data() = std::byte{page_.advise(MADV_WIPEONFORK)};
  }

  [[nodiscard]] bool in_child() const { return *page_.data() == std::byte{0} && has_other_pid(); }

 private:
  [[nodiscard, gnu::cold]] bool has_other_pid() const { return ::getpid() != pid_; }

  mapping page_{1, MAP_PRIVATE | MAP_ANONYMOUS};
  pid_t pid_ = ::getpid();
};

/// A process shows that it is alive by locking one byte of a shared file. The kernel releases the
/// lock when the process ends, for whatever reason. A socket would not do, because a forked child
/// inherits it and keeps it open. A pidfd would cost a descriptor for each peer.
///
/// When a process closes any descriptor of the file, it loses all its locks on that file.
namespace liveness_lock {

inline struct flock lock_on(int index) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = index;
  lock.l_len = 1;
  return lock;
}

/// Takes the lock on byte `index` for the calling process.
inline void hold(const file_descriptor& file, int index) {
  struct flock lock = lock_on(index);
  if (::fcntl(file.get(), F_SETLK, &lock) != 0) {
    raise_errno("lock shared memory");
  }
}

/// Returns whether any process holds the lock on byte `index`.
inline bool is_held(const file_descriptor& file, int index) {
  struct flock lock = lock_on(index);
  // Unlike F_GETLK, this query also sees the calling process's locks. That matters if
  // the ranks are threads.
  if (::fcntl(file.get(), F_OFD_GETLK, &lock) != 0) {
    raise_errno("query a lock on shared memory");
  }
  return lock.l_type != F_UNLCK;
}

}  // namespace liveness_lock

}  // namespace hvcore::detail
