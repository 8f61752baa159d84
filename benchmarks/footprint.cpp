// What a communicator takes from its host: processor time while idle and while waiting, and memory.

#include <sys/resource.h>

#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include <hvcore/hvcore.hpp>

namespace {

using communicator = hvcore::communicator<hvcore::shm_backend>;
using namespace std::chrono_literals;

double cpu_seconds() {
  timespec used{};
  ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) * 1e-9;
}

/// The most memory that this process has had resident, shared memory included.
double peak_mebibytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

void report(communicator& comm, const char* what, double value, const char* unit) {
  comm.allreduce(hvcore::tensor_view(&value, {}), {.op = hvcore::reduce_op::max});
  if (comm.rank() == 0) {
    std::printf("  %-58s %8.3f %s\n", what, value, unit);
  }
}

template <class Activity>
double percent_of_a_core(Activity activity) {
  const auto start = std::chrono::steady_clock::now();
  const double before = cpu_seconds();
  activity();
  const hvcore::seconds elapsed = std::chrono::steady_clock::now() - start;
  return 100 * (cpu_seconds() - before) / elapsed.count();
}

void measure_time(communicator& comm) {
  comm.barrier_async().wait();  // Starts the background thread.
  report(comm, "idle for 5 s", percent_of_a_core([] { std::this_thread::sleep_for(5s); }),
         "% of a core");
  const auto wait_for_rank_zero = [&] {
    std::this_thread::sleep_for(comm.rank() == 0 ? 3s : 0s);
    comm.barrier();
  };
  report(comm, "waiting 3 s for a late rank", percent_of_a_core(wait_for_rank_zero), "% of a core");
}

void measure_memory(communicator& comm) {
  constexpr std::size_t count = std::size_t{1} << 28;
  std::vector<float> tensor(count, 1);
  const auto beyond_tensor = [] { return peak_mebibytes() - count * sizeof(float) / 0x1p20; };
  comm.allreduce_async(hvcore::tensor_view(tensor)).wait();
  comm.broadcast(hvcore::tensor_view(tensor));
  report(comm, "whole process beyond a 1 GiB tensor", beyond_tensor(), "MiB");
  comm.allreduce(hvcore::tensor_view(tensor.data(), {count / 2}, {2}),
                 {.compression = hvcore::compression::bfloat16});
  report(comm, "the same after a strided, compressed allreduce", beyond_tensor(), "MiB");
}

}  // namespace

int main() {
  std::puts("# 2 ranks, shared memory; the larger of the ranks' figures");
  hvcore::spawn(2, measure_time);
  hvcore::spawn(2, measure_memory);
}
