// Sleeping on a word of shared memory until another process changes it. std::atomic::wait cannot do
// that, because it works only within one process.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

using futex_word = std::atomic<std::uint32_t>;
static_assert(futex_word::is_always_lock_free && sizeof(futex_word) == sizeof(std::uint32_t));

/// Sleeps while `word` holds `expected`, for at most `limit`. It may wake spuriously.
inline void futex_wait(futex_word& word, std::uint32_t expected, std::chrono::nanoseconds limit) {
  constexpr long per_second = 1'000'000'000;
  const timespec relative{.tv_sec = limit.count() / per_second,
                          .tv_nsec = limit.count() % per_second};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, expected, &relative, nullptr, 0);
}

/// Wakes one thread that sleeps on `word`.
inline void futex_wake(futex_word& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

}  // namespace hvcore::detail
