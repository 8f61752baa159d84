// Sleeping on a word of shared memory. std::atomic::wait works only within one process.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>

namespace hvcore::detail {

using futex_word = std::atomic<std::uint32_t>;
static_assert(futex_word::is_always_lock_free && sizeof(futex_word) == sizeof(std::uint32_t));

/// Sleeps while `word` holds `expected`, for at most `limit`. May return early for no reason.
inline void futex_wait(futex_word& word, std::uint32_t expected, std::chrono::nanoseconds limit) {
  constexpr long per_second = 1'000'000'000;
  const timespec relative{.tv_sec = limit.count() / per_second,
                          .tv_nsec = limit.count() % per_second};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, expected, &relative, nullptr, 0);
}

inline void futex_wake(futex_word& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

}  // namespace hvcore::detail
