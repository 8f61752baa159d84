// How ranks on Gloo find each other.

#include <atomic>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "hosts/support.hpp"
#include "support/log_capture.hpp"
#include "support/scoped_environment.hpp"

using namespace test;

namespace {

auto meet(hvcore::network_group group, const hvcore::config& settings = {}) {
  return hvcore::communicator(hvcore::gloo_backend(std::move(group)), settings);
}

void meet_twice(const hvcore::network_group& group) {
  for (int turn = 0; turn < 2; ++turn) {
    auto comm = meet(group);
    expect(comm.rank() == group.rank && comm.size() == group.size);
    expect_to_work(comm);
  }
}

hvcore::network_group in_directory(const scratch_file& directory, int rank, int size) {
  return {
      .rank = rank, .size = size, .job = "test", .directory = directory.path(), .interface = "lo"};
}

bool has_files(const scratch_file& directory) {
  return std::filesystem::exists(directory.path()) && !std::filesystem::is_empty(directory.path());
}

}  // namespace

TEST_CASE("ranks meet at an address, whoever comes first") {
  const std::string address = free_address();
  const int late = GENERATE(0, 2);
  run_processes(3, [&](int rank) {
    std::this_thread::sleep_for(std::chrono::milliseconds(rank == late ? 200 : 0));
    meet_twice(at_address(address, rank, 3));
  });
}

TEST_CASE("ranks meet in a directory, and leave nothing there") {
  const scratch_file directory("meeting place");
  run_processes(3, [&](int rank) { meet_twice(in_directory(directory, rank, 3)); });
  CHECK(!has_files(directory));
}

TEST_CASE("ranks meet through the user's function") {
  run_ranks(3, [](communicator& channel) {
    const auto allgather = [&](const std::string& own) { return channel.allgather_bytes(own); };
    meet_twice({.rank = channel.rank(), .size = 3, .allgather = allgather, .interface = "lo"});
  });
}

TEST_CASE("a function that does not gather is named") {
  const auto echo = [](const std::string& own) { return std::vector{own}; };
  expect_error<hvcore::usage_error>(
      [&] { return meet({.size = 2, .allgather = echo, .interface = "lo"}); },
      {"allgather function", "all 2 ranks"});
}

TEST_CASE("ranks meet where torchrun or Slurm has put rank 0") {
  const std::string port_below = std::to_string(free_port() - 1);
  const bool is_slurm = GENERATE(false, true);
  run_processes(2, [&](int rank) {
    const scoped_environment launcher =
        is_slurm ? scoped_environment{{"SLURM_PROCID", std::to_string(rank)},
                                      {"SLURM_NTASKS", "2"},
                                      {"SLURM_JOB_ID", port_below},
                                      {"SLURM_STEP_ID", "0"},
                                      {"SLURM_STEP_NODELIST", "127.0.0.[1-2,5],localhost"}}
                 : scoped_environment{{"RANK", std::to_string(rank)},
                                      {"WORLD_SIZE", "2"},
                                      {"MASTER_ADDR", "localhost"},
                                      {"MASTER_PORT", port_below}};
    hvcore::communicator<hvcore::gloo_backend> comm;
    expect(comm.rank() == rank && comm.local_size() == 2);
    expect_to_work(comm);
  });
}

TEST_CASE("a missing rank is named to all the others") {
  const std::string address = free_address();
  const int missing = GENERATE(0, 2);
  run_processes(4, [&](int rank) {
    if (rank != missing) {
      expect_error<hvcore::timeout_error>(
          [&] { return meet(at_address(address, rank, 4), {.start_timeout = hvcore::seconds(2)}); },
          {"for rank " + std::to_string(missing) + " to start", "HVCORE_START_TIMEOUT"});
    }
  });
}

TEST_CASE("what a killed run left in the directory is not used") {
  const scratch_file directory("stale");
  {
    const hvcore::detail::child_process earlier(
        [&] { return meet(in_directory(directory, 0, 2)).rank(); });
    await([&] { return has_files(directory); });
  }
  REQUIRE(has_files(directory));
  run_processes(2, [&](int rank) {
    std::this_thread::sleep_for(std::chrono::milliseconds(rank == 0 ? 200 : 0));
    meet_twice(in_directory(directory, rank, 2));
  });
}

TEST_CASE("strangers and ranks of another job are turned away") {
  using hvcore::detail::tcp_connection;
  const int port = free_port();
  const std::string address = "127.0.0.1:" + std::to_string(port);
  run_processes(2, [&](int rank) {
    std::vector<tcp_connection> strangers;
    if (rank == 1) {
      hvcore::network_group other = at_address(address, 1, 2);
      other.job = "other";
      expect_error<hvcore::mismatch_error>([&] { return meet(other); }, {"another job"});
      const auto door = hvcore::detail::ip_address::resolve("127.0.0.1")[0].with_port(port);
      strangers.emplace_back(door);  // This one stays silent.
      tcp_connection& browser = strangers.emplace_back(door);
      browser.send("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
      await([&] { return !browser.receive() && browser.has_ended(); });
    }
    log_capture log;
    auto comm = meet(at_address(address, rank, 2), {.log = log.sink()});
    expect_to_work(comm);
    if (rank == 0) {
      expect_mentions(log.lines().at(0), {"turned away 2 connections"});
    }
  });
}

TEST_CASE("ranks that disagree on the size are told") {
  const std::string address = free_address();
  run_processes(2, [&](int rank) {
    expect_error<hvcore::mismatch_error>([&] { return meet(at_address(address, rank, 2 + rank)); },
                                         {"rank 1 expects a group of 3"});
  });
}

TEST_CASE("a group that cannot meet is refused, with the cause") {
  const auto expect_refusal = [](const hvcore::network_group& group, std::string_view cause) {
    expect_error<hvcore::error>([&] { return meet(group); }, {cause});
  };
  for (const char* address : {"localhost", "localhost:0", "localhost:http", "::1:29600", ":1"}) {
    expect_refusal(at_address(address, 0, 2), "expected a host and a port");
  }
  expect_refusal(at_address("localhost:1", 2, 2), "rank 2 is not in a group of 2");
  expect_refusal(at_address("localhost:1", 0, 4097), "1 to 4096 ranks");
  expect_refusal({.size = 2, .job = "test"}, "exactly one way to meet");
  expect_refusal({.size = 2, .address = "localhost:1"}, "needs a job name");
  expect_refusal({.size = 2, .job = "test", .directory = "/dev/null/d", .interface = "lo"},
                 "cannot write in the directory");
  expect_refusal({.size = 2, .job = "test", .directory = "/dev/null/d", .interface = "eht0"},
                 "those that are up are: lo");
}

TEST_CASE("addresses are read as people write them") {
  using namespace hvcore::detail::network;
  for (const char* given : {"node1:29600", " node1 : 29600\r\n", "tcp://node1:29600"}) {
    CHECK(parse_address(given).host == "node1");
    CHECK(parse_address(given).port == 29600);
  }
  CHECK(parse_address("[fd00::1]:1").host == "fd00::1");
  CHECK(first_slurm_host("gpu[07-09,12]-ib,login1") == "gpu07-ib");
  CHECK(first_slurm_host("a1,b[1-2]") == "a1");
}
