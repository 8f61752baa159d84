// Makes one rank run out of file descriptors.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>

#include <string>
#include <vector>

#include <hvcore/detail/os/file.hpp>

#include "support/expect.hpp"

namespace test {

/// Makes the set-up call `call` while the rank `poor` has no free descriptor, then one, and so on.
/// Until there are enough, the call must fail on all ranks and leave `comm` usable.
template <class Communicator, class Call>
void expect_set_up_to_survive(Communicator& comm, int poor, const Call& call) {
  std::vector<hvcore::detail::file_descriptor> taken;
  if (comm.rank() == poor) {
    const rlimit limit{128, 128};
    expect(::setrlimit(RLIMIT_NOFILE, &limit) == 0);
    while (taken.emplace_back(::open("/dev/null", O_RDONLY | O_CLOEXEC))) {
    }
    taken.pop_back();
  }
  for (int failures = 0;; ++failures) {
    try {
      static_cast<void>(call());
      return expect(failures > 0);
    } catch (const hvcore::resource_error& problem) {
      expect_mentions(problem.what(),
                      {"rank " + std::to_string(poor) + " has too many open files"});
    }
    comm.barrier();
    taken.resize(taken.empty() ? 0 : taken.size() - 1);
  }
}

}  // namespace test
