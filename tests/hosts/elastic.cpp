// Tests run_elastic() and elastic_state, also under a spawn() that replaces lost ranks.

#include <atomic>
#include <csignal>
#include <cstdint>
#include <vector>

#include "hosts/support.hpp"

using namespace test;

namespace {

const hvcore::spawn_options quietly{.settings{.log_level = hvcore::log_level::off}};

/// Adds up the numbers below 1,200, twelve in a step, with a commit every ten steps.
struct summing_job {
  summing_job() {
    state.track("step", step);
    state.track("sum", sum);
  }

  /// Runs the job and checks its sum. A test injects its failures in `before_step(comm)`.
  template <class Comm, class Hook>
  void run(Comm& comm, Hook before_step, const hvcore::elastic_options& options = {}) {
    const auto train = [&](Comm& current) {
      while (step < 100) {
        before_step(current);
        const hvcore::row_range own = hvcore::shard_rows(12, current.rank(), current.size());
        std::uint64_t part = 0;
        for (std::size_t row = own.first; row < own.first + own.count; ++row) {
          part += 12 * step + row;
        }
        current.allreduce(hvcore::tensor_view(&part, {}));
        sum += part;
        if (++step % 10 == 0) {
          state.commit();
        }
      }
      return sum;
    };
    expect_equal(hvcore::run_elastic(comm, state, train, options), 1199 * 1200 / 2);
  }

  /// Returns a hook that kills the last rank at step 35, as long as there are more than `least`.
  [[nodiscard]] auto losing_ranks_down_to(int least) const {
    return [this, least](const auto& comm) {
      if (step == 35 && comm.size() > least && comm.rank() + 1 == comm.size()) {
        std::raise(SIGKILL);
      }
    };
  }

  hvcore::elastic_state state;
  std::uint64_t step = 0;
  std::uint64_t sum = 0;
};

}  // namespace

TEST_CASE("training rolls back to its last commit, and is told of each resize") {
  on_each_shrinking_backend([](auto connect) {
    const auto body = [&](int rank) {
      auto comm = connect(rank, 4, quietly.settings);
      summing_job job;
      std::vector<int> sizes;
      const auto on_resize = [&](const hvcore::resize_event& event) {
        expect(job.step == 30 && event.size == comm.size() && event.size == 4 - event.resets);
        expect_mentions(event.cause, {"rank " + std::to_string(event.size)});
        sizes.push_back(event.previous_size);
      };
      job.run(comm, job.losing_ranks_down_to(2), {.on_resize = on_resize});
      expect(sizes == std::vector{4, 3});
    };
    run_processes(4, body, {2, 3});
  });
}

TEST_CASE("spawn replaces lost ranks, and the replacements get the state", "[sleeps]") {
  const shared<std::atomic<int>> deaths;
  const shared<std::atomic<int>> finishers;
  const int signal = GENERATE(SIGKILL, SIGSTOP);
  const auto body = [&](communicator& comm) {
    summing_job job;
    if (!comm.is_replacement()) {
      comm.barrier();
    }
    const auto fail_twice = [&](const communicator& current) {
      expect_equal(current.size(), 3);
      if (current.rank() == 0 && *deaths < 2 && job.step == 35U + 30U * *deaths) {
        ++*deaths;
        std::raise(signal);
      }
    };
    const auto on_resize = [&](const hvcore::resize_event& event) {
      expect_equal(event.resets, deaths->load());
      comm.barrier();
    };
    job.run(comm, fail_twice, {.on_resize = on_resize});
    ++*finishers;
  };
  hvcore::spawn_options options = quietly;
  options.settings.timeout = options.settings.start_timeout = hvcore::seconds(1);
  hvcore::spawn(3, body, options, {.max_losses = 2});
  CHECK(*deaths == 2);
  CHECK(*finishers == 3);
  CHECK(::waitpid(-1, nullptr, WNOHANG) == -1);
}

TEST_CASE("a death that no shrink() follows fails the job") {
  const auto body = [](communicator& comm) {
    if (comm.rank() == 0) {
      std::raise(SIGKILL);
    }
  };
  expect_error<hvcore::error>([&] { hvcore::spawn(2, body, quietly, {}); }, {"rank 0", "signal 9"});
}

TEST_CASE("state that one rank lacks is an error on all") {
  run_ranks(3, [](communicator& comm) {
    summing_job job;
    int extra = 0;
    if (comm.rank() == 2) {
      job.state.track("extra", extra);
    }
    expect_error<hvcore::usage_error>([&] { job.state.sync(comm); }, {"'extra'", "on rank 2"});
  });
}

TEST_CASE("each limit on losses ends the job, and is named") {
  const auto expect_end = [](const hvcore::elastic_options& limits, int max_losses,
                             std::string_view cause) {
    const auto body = [&](communicator& comm) {
      summing_job job;
      job.run(comm, job.losing_ranks_down_to(1), limits);
    };
    expect_error<hvcore::error>(
        [&] { hvcore::spawn(4, body, quietly, {.max_losses = max_losses, .replace = false}); },
        {cause});
  };
  expect_end({.min_size = 5}, 3, "4 ranks, and min_size is 5");
  expect_end({.min_size = 3}, 3, "2 ranks are left, and min_size is 3");
  expect_end({.max_resets = 1}, 3, "max_resets is 1");
  expect_end({}, 0, "killed by signal 9");
}

TEST_CASE("a mismatch is not retried, and a deadlock only once", "[sleeps]") {
  const bool stalls = GENERATE(false, true);
  const auto body = [&](communicator& comm) {
    hvcore::elastic_state state;
    int attempts = 0;
    const auto train = [&](communicator& current) {
      ++attempts;
      std::vector<float> values(1 + current.rank());
      current.allreduce(hvcore::tensor_view(values),
                        {.name = stalls && current.rank() == 0 ? "a" : "b"});
    };
    if (stalls) {
      expect_error<hvcore::timeout_error>([&] { hvcore::run_elastic(comm, state, train); },
                                          {"'a'", "no rank was lost"});
    } else {
      expect_error<hvcore::mismatch_error>([&] { hvcore::run_elastic(comm, state, train); });
    }
    expect_equal(attempts, stalls ? 2 : 1);
  };
  run_ranks(2, body, {.timeout = hvcore::seconds(1)});
}

TEST_CASE("a deadlock ends the job even if each attempt commits, and rank 0 has no timeout",
          "[sleeps]") {
  const auto body = [](communicator& comm) {
    hvcore::elastic_state state;
    int attempts = 0;
    const auto train = [&](communicator& current) {
      ++attempts;
      state.commit();
      if (communicator pair = current.subgroup({1, 2})) {
        pair.barrier({.name = std::to_string(pair.rank())});
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(500));  // Only rank 0 gets here.
    };
    expect_error<hvcore::error>([&] { hvcore::run_elastic(comm, state, train); },
                                {"no rank was lost"});
    expect_equal(attempts, 4);
  };
  run_ranks(3, body, {.timeout = hvcore::seconds(1), .log_level = hvcore::log_level::off});
}

TEST_CASE("a rank that is held up and comes back costs only a retry", "[sleeps]") {
  const auto body = [](communicator& comm) {
    hvcore::elastic_state state;
    int step = 0;
    int delayed_at = -1;
    state.track("step", step);
    hvcore::run_elastic(comm, state, [&](communicator& current) {
      for (; step < 2; ++step, state.commit()) {
        if (std::exchange(delayed_at, step) != step && current.rank() == 1) {
          std::this_thread::sleep_for(std::chrono::milliseconds(1500));
        }
        current.barrier();
      }
    });
    expect(step == 2 && comm.size() == 2 && comm.parent_ranks().size() == 2);
  };
  run_ranks(2, body, {.timeout = hvcore::seconds(1), .log_level = hvcore::log_level::off});
}

TEST_CASE("sync gives every rank the newest commit that any has") {
  run_ranks(3, [](communicator& comm) {
    hvcore::elastic_state state;
    int value = comm.rank() + 10;
    std::string text = "rank " + std::to_string(comm.rank());
    state.track("value", value);
    state.track("text", [&] { return text; }, [&](std::string_view saved) { text = saved; });
    state.sync(comm);
    expect(value == 10 && text == "rank 0" && state.commit_count() == 0);
    if (comm.rank() == 2) {
      text = "a longer text";
      state.commit();
    }
    value = -1;
    state.sync(comm);
    expect(value == 10 && text == "a longer text" && state.commit_count() == 1);
  });
}

TEST_CASE("misuse of the state is refused") {
  hvcore::elastic_state state;
  int value = 0;
  state.track("value", value);
  expect_error<hvcore::usage_error>([&] { state.track("value", value); }, {"'value'", "twice"});
  expect_error<hvcore::usage_error>([&] { state.restore(); }, {"no commit"});
  state.commit();
  expect_error<hvcore::usage_error>([&] { state.track("late", value); }, {"after the first"});
  value = 1;
  state.restore();
  CHECK(value == 0);
}
