// Runs ranks on shared memory from a test, and lets them share values with it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <new>
#include <string>
#include <thread>

#include <hvcore/detail/os/memory.hpp>
#include <hvcore/hvcore.hpp>

#include "support/catch.hpp"
#include "support/expect.hpp"

namespace test {

using communicator = hvcore::communicator<hvcore::shm_backend>;
using rank_body = std::function<void(communicator&)>;

/// Returns a job name that no other running test has.
inline std::string own_job() {
  return "test " + std::to_string(::getpid());
}

/// Fails the test if an expectation fails on any rank.
inline void run_ranks(int size, const rank_body& body, const hvcore::config& settings = {},
                      hvcore::rank_kind kind = hvcore::rank_kind::process) {
  REQUIRE_NOTHROW(hvcore::spawn(size, body, {.ranks = kind, .settings = settings}));
}

/// Holds a value that forked ranks share with each other and with the test.
template <class T>
class shared {
 public:
  shared() : page_(sizeof(T), MAP_SHARED | MAP_ANONYMOUS), value_(new(page_.data()) T{}) {}

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  hvcore::detail::mapping page_;
  T* value_;
};

/// Fails if `holds()` does not become true within 30 seconds.
template <class Condition>
void await(const Condition& holds, const where& at = where::current()) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!holds()) {
    expect(std::chrono::steady_clock::now() < deadline, at);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace test
