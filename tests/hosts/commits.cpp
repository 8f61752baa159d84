// Tests how an elastic_state writes its commits to disk, and resumes from them.

#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <string>

#include "hosts/support.hpp"
#include "support/log_capture.hpp"

using namespace test;
using namespace std::string_literals;

namespace {

/// Returns the file of commit 7, in which "step" is 350. It was put together from the description
/// of the format, with a checksum from zlib. Every later release must read it.
std::string version_1() {
  return "HVCOMMIT\1\0\0\0\0\0\0\0\7\0\0\0\0\0\0\0"s + "\4\0\0\0\0\0\0\0step"s +
         "\4\0\0\0\0\0\0\0\x5e\1\0\0"s + "\xf1\x0f\xc2\x3b";
}

class saved_job {
 public:
  /// Runs the job, which makes `commits` commits that are 50 steps apart. Returns the step from
  /// which the job resumed.
  int run(int commits, const char* name = "step") {
    communicator comm({.log = log.sink()});
    hvcore::elastic_state state({.directory = directory.path()});
    int step = 0;
    state.track(name, step);
    state.sync(comm);
    const int first = step;
    for (int commit = 0; commit < commits; ++commit) {
      step += 50;
      state.commit();
    }
    return first;
  }

  void put(const char* name, const std::string& bytes) const {
    std::filesystem::create_directories(directory.path());
    std::ofstream(directory.path() / name, std::ios::binary) << bytes;
  }

  [[nodiscard]] std::string get(const char* name) const {
    std::ifstream file(directory.path() / name, std::ios::binary);
    return {std::istreambuf_iterator(file), {}};
  }

  [[nodiscard]] std::set<std::string> files() const {
    std::set<std::string> names;
    for (const auto& file : std::filesystem::directory_iterator(directory.path())) {
      names.insert(file.path().filename());
    }
    return names;
  }

  scratch_file directory{"my commits"};
  log_capture log;
};

}  // namespace

TEST_CASE("format version 1 is written and read as described") {
  saved_job job;
  CHECK(job.run(7) == 0);
  CHECK(job.get("commit-7.hvc") == version_1());
  CHECK(job.run(0) == 350);
}

TEST_CASE("the newest commits are kept, and other files are left alone") {
  saved_job job;
  job.put("notes.txt", "mine");
  job.put("commit-3.hvc.123.draft", "of a writer that was killed");
  job.put("commit-12.hvc.4.draft", "of a writer that is ahead");
  job.run(11);
  CHECK(job.files() ==
        std::set{"commit-10.hvc"s, "commit-11.hvc"s, "commit-12.hvc.4.draft"s, "notes.txt"s});
  CHECK(job.run(0) == 550);
}

TEST_CASE("a job resumes at another size") {
  const scratch_file directory("resized");
  int finished = 0;
  for (const int size : {2, 3, 1}) {
    run_ranks(size, [&](communicator& comm) {
      hvcore::elastic_state state({.directory = directory.path()});
      int runs = 0;
      state.track("runs", runs);
      hvcore::run_elastic(comm, state, [&](communicator&) {
        expect_equal(runs++, finished);
        state.commit();
      });
    });
    ++finished;
  }
}

TEST_CASE("any damage to a commit is reported, and the one before is used") {
  saved_job job;
  job.run(7);
  const std::string whole = version_1();
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] ^= 4;
    for (const std::string& damaged : {flipped, whole.substr(0, at)}) {
      job.put("commit-7.hvc", damaged);
      CHECK(job.run(0) == 300);
      CHECK(job.get("commit-7.hvc.damaged") == damaged);
    }
  }
  REQUIRE(job.log.lines().size() == 2 * whole.size());
  expect_mentions(job.log.lines().back(), {"commit-7.hvc", "damaged", "from commit 6"});
}

TEST_CASE("a job does not start afresh over commits that it cannot use") {
  saved_job job;
  job.put("commit-7.hvc", "half a file");
  expect_error<hvcore::resource_error>([&] { job.run(1); }, {"every commit", "damaged"});
  job.put("commit-7.hvc", version_1());
  expect_error<hvcore::usage_error>([&] { job.run(1, "epoch"); }, {"'step'", "does not track"});
  job.put("commit-8.hvc", "HVCOMMIT\2\0\0\0\0\0\0\0\10\0\0\0\0\0\0\0\xc4\xfa\xfe\x23"s);
  expect_error<hvcore::resource_error>([&] { job.run(1); }, {"version 2", "newer hvcore"});
  CHECK(job.files() == std::set{"commit-7.hvc"s, "commit-8.hvc"s});
}

TEST_CASE("a commit that cannot be written is still kept in memory") {
  const scratch_file directory("not a directory");
  communicator comm;
  hvcore::elastic_state state({.directory = directory.path()});
  int step = 0;
  state.track("step", step);
  state.sync(comm);
  std::filesystem::remove(directory.path());
  std::ofstream(directory.path()) << "a file";
  step = 1;
  expect_error<hvcore::resource_error>([&] { state.commit(); }, {"cannot write a commit"});
  step = 2;
  state.restore();
  CHECK(step == 1);

  hvcore::elastic_state next({.directory = directory.path()});
  expect_error<hvcore::resource_error>([&] { next.sync(comm); }, {"cannot write a commit"});
}

TEST_CASE("a commit before the first sync does not hide those on disk") {
  saved_job job;
  job.run(1);
  run_ranks(2, [&](communicator& comm) {
    hvcore::elastic_state state({.directory = job.directory.path()});
    int step = 0;
    state.track("step", step);
    state.commit();
    state.commit();
    state.sync(comm);
    expect_equal(step, 50);
  });
}

TEST_CASE("the last commit of a run reaches the disk, whatever the interval") {
  saved_job job;
  communicator comm;
  hvcore::elastic_state state(
      {.directory = job.directory.path(), .disk_interval = std::chrono::hours(1)});
  hvcore::run_elastic(comm, state, [&](communicator&) {
    for (int commit = 0; commit < 5; ++commit) {
      state.commit();
    }
  });
  CHECK(job.files() == std::set{"commit-1.hvc"s, "commit-5.hvc"s});
}

TEST_CASE("a renamed commit counts by its own number, and hides no later one") {
  saved_job job;
  job.put("commit-900.hvc", version_1());
  CHECK(job.run(3) == 350);
  CHECK(job.run(0) == 500);
  expect_mentions(job.log.lines().at(0), {"commit-900.hvc", "holds commit 7"});
}

TEST_CASE("a commit that is larger than memory is named") {
  saved_job job;
  job.put("commit-7.hvc", version_1());
  std::filesystem::resize_file(job.directory.path() / "commit-7.hvc", std::uintmax_t{1} << 43);
  expect_error<hvcore::resource_error>([&] { job.run(0); }, {"no memory", "commit-7.hvc"});
}
