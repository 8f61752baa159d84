// Measures the processor time that a communicator takes while idle and while waiting, its memory,
// and how time and memory grow with the number of tensors.

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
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

/// Returns the peak resident memory of this process, including shared memory.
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
  comm.barrier_async().wait();  // This starts the progress thread.
  report(comm, "idle for 5 s", percent_of_a_core([] { std::this_thread::sleep_for(5s); }),
         "% of a core");
  const auto wait_for_rank_zero = [&] {
    std::this_thread::sleep_for(comm.rank() == 0 ? 3s : 0s);
    comm.barrier();
  };
  report(comm, "waiting 3 s for a late rank", percent_of_a_core(wait_for_rank_zero), "% of a core");
}

/// The parent makes only blocking calls, so it has no progress thread.
void measure_interference(communicator& parent) {
  const auto time_loop = [] {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < 5'000'000; ++i) {
      asm volatile("" : "+r"(i));
    }
    return hvcore::seconds(std::chrono::steady_clock::now() - start).count();
  };
  std::vector<double> ratios;
  for (int turn = 0; turn < 201; ++turn) {
    parent.barrier();
    const double alone = time_loop();
    communicator idle = parent.split(0);
    idle.barrier_async().wait();
    ratios.push_back(time_loop() / alone);
  }
  std::ranges::sort(ratios);
  report(parent, "a busy loop beside an idle communicator slows by", 100 * (ratios[100] - 1), "%");
}

void measure_growth(communicator& comm, std::size_t tensors) {
  std::vector<float> values(tensors * 16, 1);
  std::vector<std::string> names;
  names.reserve(tensors);
  for (std::size_t i = 0; i < tensors; ++i) {
    names.push_back("block." + std::to_string(i));
  }
  std::ranges::shuffle(names, std::mt19937(static_cast<unsigned>(comm.rank())));
  std::vector<hvcore::request> requests(tensors);
  std::vector<double> times;
  comm.barrier_async().wait();
  const double memory_before = peak_mebibytes();
  for (int step = 0; step < 15; ++step) {
    comm.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t i = 0; i < tensors; ++i) {
      requests[i] =
          comm.allreduce_async(hvcore::tensor_view(&values[i * 16], 16), {.name = names[i]});
    }
    hvcore::wait_all(requests);
    times.push_back(hvcore::seconds(std::chrono::steady_clock::now() - start).count());
  }
  if (std::ranges::count(values, 1 << 15) != std::ssize(values)) {
    throw std::runtime_error("wrong sums");
  }
  std::ranges::sort(times);
  const auto each = static_cast<double>(tensors);
  const std::string step = "a step of " + std::to_string(tensors) + " tensors of 64 B takes";
  report(comm, step.c_str(), times[7] / each * 1e6, "us a tensor");
  report(comm, "and", (peak_mebibytes() - memory_before) / each * 1024, "KiB a tensor");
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
  hvcore::spawn(2, measure_interference);
  hvcore::spawn(2, measure_memory);
  for (const std::size_t tensors : {1'000, 10'000, 100'000}) {
    hvcore::spawn(2, [=](communicator& comm) { measure_growth(comm, tensors); });
  }
}
