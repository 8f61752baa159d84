// Measures how soon a small asynchronous allreduce starts if the other rank already waits for it.
// usage: mpirun -n 2 --bind-to none async_start
//
// The delay runs from rank 1's call until rank 0 has its result, so it includes waking rank 0.
// Rank 1 makes no other call meanwhile. Both ranks must be on one host, and so share a clock.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <stdexcept>
#include <thread>
#include <vector>

#include <hvcore/hvcore.hpp>

#include "race.hpp"

namespace {

using clock = std::chrono::steady_clock;

/// This is longer than config::background_delay, so rank 1's own wait never starts the call.
constexpr std::chrono::milliseconds pause{3};
constexpr int calls = 200;

/// Starts an allreduce of `value`, calls `meanwhile`, and then waits for the result.
using overlapped_sum = std::function<void(float& value, const std::function<void()>& meanwhile)>;

void rest() {
  std::this_thread::sleep_for(pause);
}

void compute() {
  for (const clock::time_point end = clock::now() + pause; clock::now() < end;) {
  }
}

/// Returns the delay of one call in microseconds.
double delay_of(const overlapped_sum& sum, int rank, const std::function<void()>& other_work) {
  float value = benchmark::input_value(1, rank);
  clock::time_point when;
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) {
    sum(value, [] {});
    when = clock::now();
  } else {
    other_work();
    when = clock::now();
    sum(value, other_work);
  }
  if (value != benchmark::summed_value(1, 2)) {
    throw std::runtime_error("the sum is wrong");
  }
  const double own = std::chrono::duration<double, std::micro>(when.time_since_epoch()).count();
  double delay = rank == 0 ? own : -own;
  MPI_Allreduce(MPI_IN_PLACE, &delay, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return delay;
}

void print_row(const char* work, const char* contender, std::vector<double>& delays) {
  std::ranges::sort(delays);
  std::printf("  %-16s  %-10s %10.1f %10.1f\n", work, contender, delays[delays.size() / 2],
              delays[delays.size() * 9 / 10]);
}

void compare(hvcore::communicator<hvcore::shm_backend>& comm, const char* work,
             const std::function<void()>& other_work) {
  const overlapped_sum with_mpi = [](float& value, const std::function<void()>& meanwhile) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request);
    meanwhile();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  };
  const overlapped_sum with_hvcore = [&](float& value, const std::function<void()>& meanwhile) {
    hvcore::request request = comm.allreduce_async(hvcore::tensor_view(&value, {}), {.name = "x"});
    meanwhile();
    request.wait();
  };
  std::vector<double> of_mpi;
  std::vector<double> of_hvcore;
  for (int call = 0; call < calls; ++call) {
    of_mpi.push_back(delay_of(with_mpi, comm.rank(), other_work));
    of_hvcore.push_back(delay_of(with_hvcore, comm.rank(), other_work));
  }
  if (comm.rank() == 0) {
    print_row(work, "MPI", of_mpi);
    print_row(work, "hvcore", of_hvcore);
  }
}

}  // namespace

int main() {
  return benchmark::run_main([] {
    hvcore::communicator<hvcore::shm_backend> comm;
    if (comm.size() != 2) {
      throw std::invalid_argument("usage: mpirun -n 2 --bind-to none async_start");
    }
    if (comm.rank() == 0) {
      std::printf("# %-16s  %-10s %10s %10s\n", "work", "contender", "median us", "90%");
    }
    compare(comm, "caller sleeps", rest);
    compare(comm, "caller computes", compute);
    return true;
  });
}
