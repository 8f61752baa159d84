// Joins the job that its launcher describes, checks an allreduce, and prints what it has joined.
// usage: probe [any|mpi|late-broadcast]

#include <chrono>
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
void report(hvcore::communicator<Backend>& comm, std::string_view backend) {
  std::vector<int> ones(100'000, 1);
  comm.allreduce(hvcore::tensor_view(ones));
  test::expect(ones == std::vector(ones.size(), comm.size()));
  std::printf("rank %d of %d on %s\n", comm.rank(), comm.size(), std::string(backend).c_str());
}

/// Rank 0 exits while the end of its broadcast is still on a slow link. Before that, the ranks idle
/// until a keepalive message of UCX would be due, which is after 20 seconds.
void broadcast_late(hvcore::communicator<hvcore::any_backend>& comm) {
  std::this_thread::sleep_for(std::chrono::seconds(21));
  std::vector<int> values(300'000, comm.rank());
  comm.broadcast(hvcore::tensor_view(values));
  test::expect(values == std::vector(values.size(), 0));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == "mpi") {
    hvcore::communicator<hvcore::mpi_backend> comm;
    report(comm, "mpi");
  } else {
    hvcore::communicator<hvcore::any_backend> comm;
    report(comm, to_string(comm.backend().choice().kind));
    if (argc > 1 && std::string_view(argv[1]) == "late-broadcast") {
      broadcast_late(comm);
    }
  }
} catch (const std::exception& problem) {
  std::printf("error: %s\n", problem.what());
  return 1;
}
