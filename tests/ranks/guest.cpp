// Tests that hvcore coexists with the application: with its threads, forks and signals, and without
// using processor time while idle or leaking resources.

#include <sys/resource.h>
#include <sys/time.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <future>
#include <vector>

#include <hvcore/detail/os/child_process.hpp>

#include "conformance/model.hpp"
#include "support/ranks.hpp"

using namespace test;
using hvcore::tensor_view;

namespace {

std::ptrdiff_t entries_in(const char* directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

void sum_some_tensors(communicator& comm) {
  for (std::size_t step = 0; step < 200; ++step) {
    const conformance::data_set<float> data{step};
    hvcore::tensor<float> values = data.input(comm.rank(), step % 8 == 0 ? 40'000 : step);
    comm.allreduce_async(values.view(), {.name = "w"}).wait();
    conformance::expect_reduced(values.view(), data, conformance::everyone(comm.size()));
  }
}

}  // namespace

TEST_CASE("requests progress while no thread waits for them") {
  const shared<std::atomic<bool>> summed;
  run_ranks(2, [&](communicator& comm) {
    std::vector<int> values(100'000, 1);
    hvcore::request request = comm.allreduce_async(tensor_view(values));
    if (comm.rank() == 0) {
      request.wait();
      *summed = true;
    }
    await([&] { return summed->load(); });
    request.wait();
    expect_equal(values.back(), 2);
  });
}

#if !defined(HVCORE_TEST_SANITIZED)
TEST_CASE("an idle communicator does not wake up", "[sleeps]") {
  run_ranks(2, [](communicator& comm) {
    const auto wake_ups = [] {
      rusage usage{};
      ::getrusage(RUSAGE_SELF, &usage);
      return usage.ru_nvcsw;
    };
    comm.barrier_async().wait();
    const long before = wake_ups();
    std::this_thread::sleep_for(std::chrono::seconds(1));
    expect(wake_ups() - before < 8);
  });
}
#endif

TEST_CASE("a communicator leaves no thread or descriptor behind") {
  run_ranks(2, [](communicator& world) {
    const auto use_another = [&] {
      communicator comm = world.split(0);
      comm.barrier_async().wait();
      const hvcore::fusion_buffer buffer = comm.make_fusion_buffer(100);
    };
    // The counts are taken after a first use, because a sanitizer starts a thread of its own when
    // the process starts its first.
    use_another();
    const std::ptrdiff_t descriptors = entries_in("/proc/self/fd");
    const std::ptrdiff_t threads = entries_in("/proc/self/task");
    for (int i = 0; i < 20; ++i) {
      use_another();
    }
    expect_equal(entries_in("/proc/self/fd"), descriptors);
    await([&] { return entries_in("/proc/self/task") <= threads; });
  });
}

TEST_CASE("a forked child cannot use or harm its parent's communicator") {
  run_ranks(2, [](communicator& comm) {
    hvcore::detail::child_process child([&] {
      expect_error<hvcore::usage_error>([&] { comm.barrier(); }, {"forked"});
      const communicator destroyed = std::move(comm);
      return 0;
    });
    await([&] { return child.has_ended(); });
    expect_equal(child.status(), 0);
    // Rank 1 is late, so that rank 0 waits long enough to probe its liveness.
    std::this_thread::sleep_for(std::chrono::milliseconds(300 * comm.rank()));
    sum_some_tensors(comm);
  });
}

TEST_CASE("a storm of signals does no harm") {
  run_ranks(3, [](communicator& world) {
    struct sigaction interrupting{};
    interrupting.sa_handler = [](int) {};
    const itimerval often{.it_interval = {0, 200}, .it_value = {0, 200}};
    expect(::sigaction(SIGALRM, &interrupting, nullptr) == 0);
    expect(::setitimer(ITIMER_REAL, &often, nullptr) == 0);
    communicator comm = world.split(0);
    const hvcore::fusion_buffer buffer = comm.make_fusion_buffer(16 << 20);
    sum_some_tensors(comm);
  });
}

TEST_CASE("a series of the shortest waits makes progress, and sees a lost rank") {
  const hvcore::seconds limit(GENERATE(0, 1e-5));
  const auto body = [=](communicator& comm) {
    const auto poll = [=](hvcore::request pending) {
      while (!pending.wait_for(limit)) {
      }
      pending.wait();
    };
    poll(comm.barrier_async());
    if (comm.rank() == 0) {
      expect_error<hvcore::peer_error>([&] { poll(comm.barrier_async()); }, {"rank 1"});
    }
  };
  run_ranks(2, body, {.background_thread = GENERATE(false, true)});
}

TEST_CASE("a wait with a limit returns while a rank is missing, and leaves the call pending") {
  const auto body = [](communicator& comm) {
    float value = 1;
    hvcore::request sum;
    if (comm.rank() == 0) {
      sum = comm.allreduce_async(hvcore::tensor_view(&value, {}), {.name = "late"});
      expect(!sum.wait_for(hvcore::seconds(0)) && !sum.wait_for(hvcore::seconds(0.01)));
    }
    comm.barrier();
    if (comm.rank() != 0) {
      sum = comm.allreduce_async(hvcore::tensor_view(&value, {}), {.name = "late"});
    }
    expect(sum.wait_for(hvcore::seconds::max()));
    sum.wait();
    expect(value == 2 && sum.wait_for(hvcore::seconds(0)));
  };
  run_ranks(2, body, {.background_thread = GENERATE(false, true)});
}

TEST_CASE("two communicators run at once on two threads") {
  const auto body = [](communicator& comm) {
    communicator twin = comm.split(0);
    auto other = std::async(std::launch::async, [&] { sum_some_tensors(twin); });
    sum_some_tensors(comm);
    other.get();
  };
  run_ranks(3, body, {}, hvcore::rank_kind::thread);
}
