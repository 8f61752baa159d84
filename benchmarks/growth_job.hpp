// Starts the jobs of the benchmarks of growth, on this host or on two test hosts.
#pragma once

#include <fcntl.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include <hvcore/backends/any.hpp>

#include "hosts/addresses.hpp"
#include "support/growing_job.hpp"

namespace benchmark {

/// What the command line has chosen.
struct growth_setup {
  growth_setup(int argc, char** argv) : has_two_hosts(argc == 3) {
    if (argc < 2 || argc > 3 || (argc == 3 && argv[2] != std::string("--two-hosts"))) {
      throw std::invalid_argument(std::string("usage: ") + argv[0] + " BACKEND [--two-hosts]");
    }
    backend = argv[1];
  }

  [[nodiscard]] const char* scope() const { return has_two_hosts ? "network" : "host"; }

  std::string backend;
  bool has_two_hosts;
};

inline void move_to_host(int host) {
  const std::string path = "/run/netns/h" + std::to_string(host);
  const hvcore::detail::file_descriptor network(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (::setns(network.get(), CLONE_NEWNET) != 0) {
    throw std::runtime_error("--two-hosts needs scripts/on-hosts");
  }
}

/// Starts two ranks of `body`, which newcomers run too.
template <class Body>
void run_job(const growth_setup& chosen, const Body& body, int newcomers) {
  const bool spans = chosen.has_two_hosts;
  test::growing_job job(
      {{"HVCORE_BACKEND", chosen.backend},
       {"HVCORE_GROWTH", chosen.scope()},
       {"HVCORE_ADDRESS", spans ? "10.0.0.1:29600" : test::free_address()}},
      [&](int number) {
        if (spans) {
          move_to_host(std::min(number, 1));
        }
        hvcore::communicator<hvcore::any_backend> comm;
        body(comm);
      },
      std::chrono::minutes(20));
  job.start(2);
  for (int count = 0; count < newcomers; ++count) {
    const int number = job.add_newcomer({{"HVCORE_JOB_HOSTS", spans ? "10.0.0.1" : "127.0.0.1"}});
    job.await_status(number, "member");
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    job.ask_to_leave(number);
    test::expect(job.succeeds(number));
  }
  if (!job.succeeds(0) || !job.succeeds(1)) {
    throw std::runtime_error(job.status(0) + job.status(1));
  }
}

}  // namespace benchmark
