// Tests what the other ranks see when a rank on shared memory stalls, dies, stops or shuts down.

#include <atomic>
#include <csignal>
#include <future>
#include <vector>

#include "conformance/stalls.hpp"
#include "support/ranks.hpp"
#include "support/scoped_environment.hpp"

using namespace test;
using hvcore::tensor_view;

namespace {

enum class moment : char { idle, negotiating, mid_transfer, any };

void reduce_for_ever(communicator& comm, const tensor_view<float>& values) {
  while (true) {
    comm.allreduce(values, {.op = hvcore::reduce_op::max});
  }
}

/// Raises `signal` in the middle of a collective. It does so from the allocator, which runs after
/// the ranks have matched the call and before they transfer the rows.
void gather_and_raise(communicator& comm, const tensor_view<float>& values, int signal) {
  comm.allgather(values, [signal](const hvcore::shape&) {
    std::raise(signal);
    return tensor_view<float>();
  });
}

void die_at(moment when, communicator& comm, const tensor_view<float>& values) {
  if (when == moment::mid_transfer) {
    gather_and_raise(comm, values, SIGKILL);
  }
  auto killer = std::async(std::launch::async, [] {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    std::raise(SIGKILL);
  });
  if (when == moment::negotiating) {
    comm.barrier({.name = "only here"});
  } else if (when == moment::any) {
    reduce_for_ever(comm, values);
  }
  killer.wait();
}

/// Simulates lost control messages. While `*loses_messages` is true, no exchange completes.
struct lossy_backend : hvcore::shm_backend {
  explicit lossy_backend(const bool& flag) : loses_messages(&flag) {}

  hvcore::exchange_result poll_exchange() {
    return *loses_messages ? hvcore::exchange_result() : shm_backend::poll_exchange();
  }

  const bool* loses_messages;
};

}  // namespace

TEST_CASE("a round whose messages are lost times out, though no rank is absent", "[sleeps]") {
  run_ranks(1, [](communicator& /*world*/) {
    bool loses_messages = false;
    hvcore::communicator comm(lossy_backend(loses_messages), {.timeout = hvcore::seconds(0.1)});
    loses_messages = true;
    expect_error<hvcore::timeout_error>([&] { comm.barrier({.name = "lost"}); },
                                        {"'lost'", "no rank is absent", "HVCORE_TIMEOUT"});
  });
}

TEST_CASE("stalls, timeouts and departures are explained", "[sleeps]") {
  run_ranks(3, [](communicator& world) {
    const auto connect = [](const hvcore::config& settings) { return communicator(settings); };
    conformance::stall_cases(connect, [&] { world.barrier(); }).run();
  });
}

TEST_CASE("a dead rank fails every request of every survivor") {
  const int victim = GENERATE(0, 2);
  const moment when =
      GENERATE(moment::idle, moment::negotiating, moment::mid_transfer, moment::any);
  const shared<std::atomic<int>> survivors;
  const auto body = [&](communicator& comm) {
    hvcore::fusion_buffer buffer = comm.make_fusion_buffer(4 << 20);
    const tensor_view values = buffer.allocate<float>(1 << 20);
    if (comm.rank() == victim) {
      die_at(when, comm, values);
    }
    hvcore::request other = comm.barrier_async({.name = "other"});
    const auto train = [&] {
      if (when == moment::mid_transfer) {
        static_cast<void>(comm.allgather(values));
      }
      reduce_for_ever(comm, values);
    };
    expect_equal(expect_error<hvcore::peer_error>(train, {"died"}).rank(), victim);
    expect_equal(expect_error<hvcore::peer_error>([&] { other.wait(); }).rank(), victim);
    comm.shutdown();
    ++*survivors;
  };
  // The grace period bounds the time to detect the death, since spawn kills a slower survivor.
  expect_error<hvcore::error>([&] { hvcore::spawn(3, body, {.grace = hvcore::seconds(2)}); },
                              {"rank " + std::to_string(victim) + " failed", "signal 9"});
  CHECK(*survivors == 2);
}

TEST_CASE("a child of a dead rank does not keep it alive", "[sleeps]") {
  const auto body = [](communicator& comm) {
    if (comm.rank() == 0) {
      expect_error<hvcore::peer_error>([&] { comm.barrier(); }, {"rank 1", "died"});
      throw hvcore::usage_error("seen");
    }
    if (::fork() == 0) {
      std::this_thread::sleep_for(std::chrono::seconds(3));
    }
    ::_exit(0);
  };
  const auto run = [&] { hvcore::spawn(2, body, {.settings = {.timeout = hvcore::seconds(2)}}); };
  CHECK_NOTHROW(expect_error<hvcore::usage_error>(run, {"seen"}));
}

TEST_CASE("a rank that stops in mid-transfer is named by the timeout", "[sleeps]") {
  const auto body = [](communicator& comm) {
    std::vector<float> values(1 << 16);
    if (comm.rank() == 1) {
      gather_and_raise(comm, tensor_view(values), SIGSTOP);
    }
    static_cast<void>(comm.allgather(tensor_view(values)));
  };
  const hvcore::spawn_options options{.settings = {.timeout = hvcore::seconds(1)}, .grace = {}};
  CHECK_NOTHROW(expect_error<hvcore::timeout_error>([&] { hvcore::spawn(3, body, options); },
                                                    {"for rank 1 in the middle of a collective"}));
}

TEST_CASE("submissions that race a shutdown each complete or fail") {
  std::atomic<int> completed = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const auto body = [&](communicator& comm) {
      auto submitter = std::async(std::launch::async, [&] {
        while (true) {
          int value = 1;
          comm.allreduce_async(tensor_view(&value, {})).wait();
          expect_equal(value, 2);
          ++completed;
        }
      });
      if (comm.rank() == trial % 2) {
        std::this_thread::sleep_for(std::chrono::microseconds(trial % 400));
        comm.shutdown();
        expect_error<hvcore::usage_error>([&] { submitter.get(); }, {"shut down"});
      } else {
        expect_error<hvcore::peer_error>([&] { submitter.get(); }, {"left"});
      }
    };
    run_ranks(2, body, {.background_delay = {}}, hvcore::rank_kind::thread);
  }
  CHECK(completed > 0);
}

TEST_CASE("a request may outlive its communicator") {
  int value = 5;
  hvcore::request pending;
  {
    communicator comm({.background_thread = false});
    pending = comm.allreduce_async(tensor_view(&value, {}));
  }
  CHECK_NOTHROW(expect_error<hvcore::usage_error>([&] { pending.wait(); }, {"shut down"}));
}

TEST_CASE("the error of a dropped request is logged") {
  run_ranks(2, [](communicator&) {
    log_capture log;
    communicator comm({.log = log.sink()});
    std::vector<int> values(1 + comm.rank());
    static_cast<void>(comm.allreduce_async(tensor_view(values), {.name = "dropped"}));
    expect_mentions(log.lines().at(0), {"nobody waited for 'dropped'", "shape"});
    static_cast<void>(comm.allgather_async(tensor_view(values), tensor_view<int>()));
    expect_mentions(log.lines().at(1), {"nobody waited", "the output is int32 [0]"});
  });
}

TEST_CASE("wait_all finishes every request before it throws") {
  run_ranks(2, [](communicator& comm) {
    std::vector<int> uneven(1 + comm.rank());
    int even = 1;
    std::array requests{comm.allreduce_async(tensor_view(uneven)),
                        comm.allreduce_async(tensor_view(&even, {}))};
    expect_error<hvcore::mismatch_error>([&] { hvcore::wait_all(requests); });
    expect_equal(even, 2);
  });
}

TEST_CASE("a misspelt variable gets a warning") {
  const scoped_environment variables{{"HVCORE_TIMOUT", "5"}, {"HVCORE_START_TIMEOUT", "50"}};
  log_capture log;
  const communicator comm({.log = log.sink()});
  CHECK(log.lines() ==
        std::vector<std::string>{"'HVCORE_TIMOUT' is not one of hvcore's variables"});
}

TEST_CASE("too many pending requests are refused, and the others are told") {
  run_ranks(2, [](communicator& world) {
    communicator comm({.max_pending = world.rank() == 0 ? 2U : 100U});
    std::array held{comm.barrier_async(), comm.barrier_async()};
    if (comm.rank() == 0) {
      expect_error<hvcore::usage_error>([&] { comm.barrier(); }, {"HVCORE_MAX_PENDING"});
    } else {
      expect_error<hvcore::mismatch_error>([&] { comm.barrier(); }, {"rank 0", "max_pending"});
    }
    held[0].wait();
    comm.barrier();
  });
}

TEST_CASE("a host backend refuses a group in GPU memory") {
  communicator comm;
  float value = 0;
  const hvcore::tensor_view<float, hvcore::cuda_space> view(&value, 1);
  CHECK_NOTHROW(expect_error<hvcore::usage_error>([&] { comm.grouped_allreduce({view}); },
                                                  {"this backend cannot use GPU memory"}));
}

TEST_CASE("an allocator that calls its communicator gets an error, not a deadlock") {
  communicator comm;
  float value = 0;
  const auto allocate = [&](const hvcore::shape&) {
    comm.barrier();
    return tensor_view<float>();
  };
  const auto gather = [&] { comm.allgather(tensor_view(&value, 1), allocate); };
  expect_error<hvcore::usage_error>(gather, {"must not call its communicator"});
  CHECK_NOTHROW(comm.barrier());
}
