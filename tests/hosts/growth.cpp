// Tests jobs that admit newcomers and let ranks leave. faults/ has those between test hosts.

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <string>
#include <vector>

#include "hosts/support.hpp"
#include "support/growing_job.hpp"
#include "support/scoped_environment.hpp"

namespace growth {
namespace {

using namespace test;
using any_communicator = hvcore::communicator<hvcore::any_backend>;

/// What the test shares with the processes of its job.
struct controls {
  std::atomic<bool> may_finish;
  std::atomic<bool> must_hold;  ///< While this is set, rank 0 waits before its next commit.
  std::atomic<bool> is_holding;
  std::atomic<int> leaver;  ///< The process for which `should_leave` is true, plus one.
  std::atomic<int> hanger;  ///< The process whose training function hangs, plus one.
  std::atomic<std::uint64_t> commits;
  std::atomic<int> repeated_steps;
  std::atomic<int> recoveries;
  std::array<std::atomic<std::uint64_t>, 8> first_step;  ///< Where each process began to train.
};

/// Adds up the numbers from 0, twelve in each step, of which each rank takes its share.
class summing_job : public growing_job {
 public:
  explicit summing_job(const std::string& backend, variables common = {})
      : growing_job(with_backend(backend, std::move(common)), [this](int own) { train(own); }) {}

  /// Lets the job finish, and checks that these processes are its ranks, in this order.
  void expect_to_finish_with(const std::vector<int>& numbers) {
    const auto place = [&](std::size_t rank) {
      return "member " + std::to_string(rank) + " " + std::to_string(numbers.size()) + "\n";
    };
    for (std::size_t rank = 0; rank < numbers.size(); ++rank) {
      await([&] { return status(numbers[rank]).ends_with(place(rank)); });
    }
    shared_->may_finish = true;
    for (std::size_t rank = 0; rank < numbers.size(); ++rank) {
      CHECK(succeeds(numbers[rank]));
      CHECK(status(numbers[rank]).ends_with(place(rank) + "finished\n"));
    }
  }

  /// Keeps the job from committing until release() is called.
  void hold() {
    shared_->must_hold = true;
    await([&] { return shared_->is_holding.load(); });
  }

  void release() { shared_->must_hold = false; }

  controls* operator->() const { return &*shared_; }

  std::size_t weight_count = 1000;
  std::filesystem::path directory;
  hvcore::seconds disk_interval{0};

 private:
  static constexpr std::uint64_t batch = 12;

  static variables with_backend(const std::string& backend, variables common) {
    common.insert({{"HVCORE_BACKEND", backend},
                   {"HVCORE_ADDRESS", free_address()},
                   {"HVCORE_INTERFACE", "lo"}});
    return common;
  }

  void train(int number) {
    any_communicator comm;
    const bool is_newcomer = comm.is_newcomer();
    std::vector<std::uint32_t> weights(weight_count);
    std::iota(weights.begin(), weights.end(), is_newcomer ? 1U : 7U);
    hvcore::elastic_state state({.directory = directory, .disk_interval = disk_interval});
    state.track("step", step_);
    state.track("sum", sum_);
    state.track("weights", hvcore::tensor_view(weights));
    const auto on_resize = [&](const hvcore::resize_event& event) {
      expect(event.size == comm.size() && event.previous_size > 0);
      shared_->recoveries += event.cause.starts_with("a rank has asked") ? 0 : 1;
    };
    hvcore::run_elastic(
        comm, state, [&](any_communicator& current) { run_steps(current, state, number); },
        {.on_resize = on_resize, .should_leave = [&] { return shared_->leaver == number + 1; }});
    expect(weights.front() == 7 && weights.back() == weight_count + 6);
    expect(!comm.is_newcomer() && state.commit_count() == step_);
  }

  void run_steps(any_communicator& comm, hvcore::elastic_state& state, int number) {
    if (furthest_ == 0) {
      shared_->first_step[number] = step_;
    }
    while (true) {
      while (shared_->hanger == number + 1 ||
             (comm.rank() == 0 && (shared_->is_holding = shared_->must_hold.load()))) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      std::array<std::uint64_t, 2> totals{0, shared_->may_finish ? 1U : 0U};
      const hvcore::row_range own = hvcore::shard_rows(batch, comm.rank(), comm.size());
      for (std::size_t row = own.first; row < own.first + own.count; ++row) {
        totals[0] += step_ * batch + row;
      }
      comm.allreduce(hvcore::tensor_view(totals), {.name = "totals"});
      if (totals[1] != 0) {
        return;
      }
      shared_->repeated_steps += step_ < furthest_ ? 1 : 0;
      furthest_ = ++step_;
      sum_ += totals[0];
      expect_equal(sum_, step_ * batch * (step_ * batch - 1) / 2);
      state.commit();
      shared_->commits = step_;
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }

  shared<controls> shared_;
  std::uint64_t step_ = 0;
  std::uint64_t sum_ = 0;
  std::uint64_t furthest_ = 0;
};

std::string each_backend() {
  return GENERATE("shm", "gloo", "shm+gloo");
}

TEST_CASE("a job grows from one rank, and ranks leave it, with no step repeated", "[sleeps]") {
  summing_job job(each_backend());
  job.weight_count = 2'500'000;  // The state travels in two pieces.
  job.start(1);
  job.hold();
  for (int count = 0; count < 3; ++count) {
    job.await_status(job.add_newcomer(), "waiting");
  }
  job.release();
  job.await_status(3, "member 3 4");
  CHECK(job.status(0).starts_with("member 0 1\nmember 0 2\n"));  // A job at most doubles.

  job.ask_to_leave(0);
  CHECK(job.succeeds(0));
  CHECK(job.status(0).ends_with("left\n"));
  job.await_status(job.add_newcomer(), "member 3 4");  // It has found the new rank 0.
  job->leaver = 2 + 1;
  CHECK(job.succeeds(2));
  job.expect_to_finish_with({1, 3, 4});
  CHECK(job->first_step[4] > 0);
  CHECK(job->repeated_steps == 0);
  CHECK(job->recoveries == 0);
}

TEST_CASE("a newcomer that dies or stalls does no harm, and keeps no other out", "[sleeps]") {
  summing_job job(each_backend(), {{"HVCORE_ADMISSION_TIMEOUT", "2"}});
  const int signal = GENERATE(SIGKILL, SIGSTOP);
  job.start(2);
  job.hold();
  job.await_status(job.add_newcomer(), "waiting");
  job.await_status(job.add_newcomer(), "waiting");
  job.send_signal(2, signal);
  job.release();
  job.await_status(3, "member 2 3");
  if (signal == SIGSTOP) {
    job.send_signal(2, SIGCONT);
    job.expect_to_finish_with({0, 1, 3, 2});
  } else {
    job.expect_to_finish_with({0, 1, 3});
  }
  CHECK(job->repeated_steps == 0);
  CHECK(job->recoveries == 0);
}

TEST_CASE("a newcomer that does not fit is refused before it holds up the job", "[sleeps]") {
  summing_job job("shm");
  job.start(2);
  const auto expect_refusal = [&](const growing_job::variables& own, phrases reason) {
    const int newcomer = job.add_newcomer(own);
    CHECK(!job.succeeds(newcomer));
    CHECK(job.status(newcomer).starts_with("refused "));
    expect_mentions(job.status(newcomer), reason);
  };
  expect_refusal({{"HVCORE_SECRET", "another"}}, {"HVCORE_SECRET"});
  expect_refusal({{"HVCORE_BACKEND", "gloo"}}, {"backend: Gloo", "backend: shared memory"});
  expect_refusal({{"HVCORE_CACHE_CAPACITY", "5"}}, {"HVCORE_CACHE_CAPACITY): 5"});
  expect_refusal({{"HVCORE_MIN_SIZE", "3"}}, {"HVCORE_MIN_SIZE): 3", "HVCORE_MIN_SIZE): 1"});
  expect_refusal({{"HVCORE_MAX_RESETS", "3"}}, {"HVCORE_MAX_RESETS: 3"});
  job.weight_count = 999;
  expect_refusal({}, {"weights: 3996 bytes", "weights: 4000 bytes"});
  job.expect_to_finish_with({0, 1});
  CHECK(job.status(0) == "member 0 2\nfinished\n");
}

TEST_CASE("a waiting newcomer finds the next rank 0 if the first dies or stops", "[sleeps]") {
  summing_job job("shm", {{"HVCORE_TIMEOUT", "3"}, {"HVCORE_START_TIMEOUT", "2"}});
  job.start(2);
  job.hold();
  job.await_status(job.add_newcomer(), "waiting");
  job.send_signal(0, GENERATE(SIGKILL, SIGSTOP));
  job.release();
  job.expect_to_finish_with({1, 2});
}

TEST_CASE("a former rank 0 that hangs does not keep a newcomer from the job", "[sleeps]") {
  summing_job job("shm", {{"HVCORE_TIMEOUT", "2"}, {"HVCORE_START_TIMEOUT", "2"}});
  job.start(2);
  job.hold();
  job->hanger = 0 + 1;
  job.release();
  // Both names lead to the same ranks, each of which must get only one application.
  job.await_status(job.add_newcomer({{"HVCORE_JOB_HOSTS", "127.0.0.1,localhost"}}), "waiting");
  job.expect_to_finish_with({1, 2});
}

TEST_CASE("first ranks with different minimum sizes all fail", "[sleeps]") {
  growing_job job({}, [](int number) {
    hvcore::communicator<hvcore::any_backend> comm;
    hvcore::membership members("", 2 + number);
    expect_error<hvcore::mismatch_error>([&] { return members.settle(comm); },
                                         {"HVCORE_MIN_SIZE", "2 on one rank and 3 on another"});
  });
  job.start(2);
  CHECK((job.succeeds(0) && job.succeeds(1)));
}

TEST_CASE("a commit that is held back is written before the job may end", "[sleeps]") {
  const scratch_file commits("commits");
  summing_job job("shm", {{"HVCORE_MIN_SIZE", "2"}, {"HVCORE_ELASTIC_TIMEOUT", "200ms"}});
  job.directory = commits.path();
  job.disk_interval = std::chrono::hours(1);
  job.start(2);
  await([&] { return job->commits >= 5; });
  if (GENERATE(false, true)) {
    job.ask_to_leave(0);
  } else {
    job.send_signal(0, SIGKILL);
  }
  CHECK(!job.succeeds(1));

  summing_job restarted("shm");
  restarted.directory = commits.path();
  restarted.start(1);
  restarted.expect_to_finish_with({0});
  CHECK(restarted->first_step[0] >= 4);
}

TEST_CASE("the last rank stays until a newcomer has the state", "[sleeps]") {
  summing_job job(each_backend());
  job.start(2);
  job.hold();
  job.ask_to_leave(0);
  job.ask_to_leave(1);
  job.release();
  CHECK(job.succeeds(1));
  job.await_status(0, "member 0 1");
  job.add_newcomer();
  CHECK(job.succeeds(0));
  job.expect_to_finish_with({2});
  CHECK(job->first_step[2] > 0);
}

TEST_CASE("a job below its minimum size waits for newcomers", "[sleeps]") {
  summing_job job("shm", {{"HVCORE_MIN_SIZE", "2"}, {"HVCORE_MAX_RESETS", "1"}});
  job.start(1);
  job.await_status(0, "member 0 1");
  job.await_status(job.add_newcomer(), "member 1 2");
  job.hold();
  CHECK(job->first_step[1] == 0);
  job.send_signal(1, SIGKILL);
  job.release();
  job.await_status(0, "member 0 2\nmember 0 1");
  job.await_status(job.add_newcomer(), "member 1 2");
  job.send_signal(2, SIGKILL);
  CHECK(!job.succeeds(0));
  expect_mentions(job.status(0), {"max_resets is 1"});
}

TEST_CASE("a job gives up if no newcomer comes in time", "[sleeps]") {
  summing_job job("shm", {{"HVCORE_MIN_SIZE", "3"}, {"HVCORE_ELASTIC_TIMEOUT", "200ms"}});
  job.start(2);
  for (const int rank : {0, 1}) {
    CHECK(!job.succeeds(rank));
    expect_mentions(job.status(rank), {"has 2 ranks and needs 3", "HVCORE_ELASTIC_TIMEOUT"});
  }
}

TEST_CASE("a newcomer that is not admitted never trains", "[sleeps]") {
  summing_job job("shm");
  job.start(1);
  job.hold();
  job.await_status(job.add_newcomer(), "waiting");
  job.await_status(job.add_newcomer(), "waiting");
  job.ask_to_leave(2);
  CHECK(job.succeeds(2));
  CHECK(job.status(2).ends_with("waiting\nleft\n"));
  job->may_finish = true;
  job.release();
  CHECK(job.succeeds(1));
  CHECK(job.status(1).ends_with("waiting\nlate\n"));
  CHECK(job.succeeds(0));
  CHECK(!job.succeeds(job.add_newcomer({{"HVCORE_ELASTIC_TIMEOUT", "200ms"}})));
  CHECK(job.status(3).starts_with("error timeout: this newcomer has looked for its job"));
  expect_mentions(job.status(3), {"loopback"});
}

TEST_CASE("a newcomer that becomes rank 0 goes on with the commits on disk", "[sleeps]") {
  const scratch_file commits("commits");
  std::uint64_t taken_over_at = 0;
  {
    summing_job job("shm");
    job.directory = commits.path();
    job.start(1);
    job.await_status(job.add_newcomer(), "member 1 2");
    job.ask_to_leave(0);
    job.await_status(1, "member 0 1");
    job.add_newcomer();
    job.expect_to_finish_with({1, 2});
    taken_over_at = job->first_step[2];
  }
  summing_job restarted("shm");
  restarted.directory = commits.path();
  restarted.start(2);
  restarted.expect_to_finish_with({0, 1});
  CHECK(taken_over_at > 0);
  CHECK(restarted->first_step[0] >= taken_over_at);
}

TEST_CASE("a newcomer has the place that its launcher expects, and can make no call") {
  const scoped_environment launch{{"HVCORE_JOB_HOSTS", "127.0.0.1"},
                                  {"HVCORE_RANK", "5"},
                                  {"HVCORE_SIZE", "8"},
                                  {"LOCAL_RANK", "1"}};
  any_communicator comm;
  CHECK((comm.is_newcomer() && comm.is_replacement()));
  CHECK((comm.rank() == 5 && comm.size() == 8 && comm.local_rank() == 1));
  expect_error<hvcore::usage_error>([&] { comm.barrier(); }, {"newcomer", "run_elastic()"});
  expect_error<hvcore::usage_error>([] { return hvcore::membership(""); }, {"HVCORE_GROWTH"});
}

TEST_CASE("growth that cannot work is an error at the start") {
  const auto expect_rejection = [](const growing_job::variables& common, int size, phrases reason) {
    summing_job job("shm", common);
    job.start(size);
    CHECK(!job.succeeds(0));
    expect_mentions(job.status(0), reason);
  };
  expect_rejection({{"HVCORE_GROWTH", "yes"}}, 1, {"expected off, host or network"});
  expect_rejection({{"HVCORE_SECRET", ""}}, 1, {"needs HVCORE_JOB and HVCORE_SECRET"});
  expect_rejection({{"HVCORE_GROWTH", "network"}}, 2, {"serves one host"});
  expect_rejection({{"HVCORE_GROWTH", "off"}}, 1, {"only if HVCORE_GROWTH is set"});
}

}  // namespace
}  // namespace growth
