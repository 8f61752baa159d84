// Joins the job that its launcher describes, checks an allreduce, and prints what it has joined.
// usage: probe [any|mpi|broadcast|late-broadcast|stopped-broadcast]

#include <chrono>
#include <csignal>
#include <cstdio>
#include <exception>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <hvcore/backends/any.hpp>

#include "support/expect.hpp"

namespace {

template <class Backend>
void report(hvcore::communicator<Backend>& comm, std::string_view backend,
            std::size_t count = 100'000) {
  std::vector<int> ones(count, 1);
  comm.allreduce(hvcore::tensor_view(ones));
  test::expect(ones == std::vector(ones.size(), comm.size()));
  std::printf("rank %d of %d on %s\n", comm.rank(), comm.size(), std::string(backend).c_str());
}

/// Rank 0 exits while the end of its broadcast is still on a slow link.
void broadcast(hvcore::communicator<hvcore::any_backend>& comm, std::size_t count) {
  std::vector<int> values(count, comm.rank());
  comm.broadcast(hvcore::tensor_view(values));
  test::expect(values == std::vector(values.size(), 0));
}

void go_on(hvcore::communicator<hvcore::any_backend>& comm, std::string_view mode) {
  if (mode == "broadcast") {
    broadcast(comm, 1'047'500);
  } else if (mode == "late-broadcast") {
    std::this_thread::sleep_for(std::chrono::seconds(21));  // UCX's keepalive is due after 20.
    broadcast(comm, 300'000);
  } else if (mode == "stopped-broadcast") {
    if (comm.rank() == 0) {
      std::thread([] {
        std::this_thread::sleep_for(std::chrono::seconds(1));
        std::raise(SIGSTOP);
      }).detach();
    }
    broadcast(comm, 10'000'000);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == "mpi") {
    hvcore::communicator<hvcore::mpi_backend> comm;
    report(comm, "mpi");
  } else {
    hvcore::communicator<hvcore::any_backend> comm;
    const std::string_view mode = argc > 1 ? argv[1] : "";
    // After a short allreduce, the broadcast is the first transfer, and must make its connections.
    const bool is_short = mode == "broadcast" || mode == "stopped-broadcast";
    report(comm, to_string(comm.backend().choice().kind), is_short ? 1 : 100'000);
    go_on(comm, mode);
  }
} catch (const std::exception& problem) {
  std::printf("error: %s\n", problem.what());
  return 1;
}
