// Tests the TCP rendezvous, by which the ranks of the Gloo backend find each other.

#include <atomic>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <hvcore/detail/bootstrap/network_group_setup.hpp>
#include <hvcore/detail/os/child_process.hpp>
#include <hvcore/detail/os/tcp.hpp>

#include "hosts/support.hpp"
#include "support/log_capture.hpp"
#include "support/scarce_descriptors.hpp"
#include "support/scoped_environment.hpp"

using namespace test;

namespace {

auto connect_group(hvcore::network_group group, const hvcore::config& settings = {}) {
  return hvcore::communicator(hvcore::gloo_backend(std::move(group)), settings);
}

void connect_twice(const hvcore::network_group& group) {
  for (int repeat = 0; repeat < 2; ++repeat) {
    auto comm = connect_group(group);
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

TEST_CASE("ranks find each other at an address, whoever comes first", "[sleeps]") {
  const std::string address = free_address();
  const int late = GENERATE(0, 2);
  run_processes(3, [&](int rank) {
    std::this_thread::sleep_for(std::chrono::milliseconds(rank == late ? 200 : 0));
    connect_twice(at_address(address, rank, 3));
  });
}

TEST_CASE("ranks find each other in a directory, and leave nothing there") {
  const scratch_file directory("rendezvous directory");
  run_processes(3, [&](int rank) { connect_twice(in_directory(directory, rank, 3)); });
  CHECK(!has_files(directory));
}

TEST_CASE("ranks find each other through the user's function") {
  run_ranks(3, [](communicator& channel) {
    const auto allgather = [&](const std::string& own) { return channel.allgather_bytes(own); };
    connect_twice({.rank = channel.rank(), .size = 3, .allgather = allgather, .interface = "lo"});
  });
}

TEST_CASE("a function that does not gather is named") {
  const auto echo = [](const std::string& own) { return std::vector{own}; };
  expect_error<hvcore::usage_error>(
      [&] { return connect_group({.size = 2, .allgather = echo, .interface = "lo"}); },
      {"allgather function", "all 2 ranks"});
}

TEST_CASE("ranks find each other where torchrun or Slurm has put rank 0") {
  const std::string number = std::to_string(free_port());
  const bool is_slurm = GENERATE(false, true);
  run_processes(2, [&](int rank) {
    const scoped_environment launcher =
        is_slurm ? scoped_environment{{"SLURM_PROCID", std::to_string(rank)},
                                      {"SLURM_NTASKS", "2"},
                                      {"SLURM_JOB_ID", number},
                                      {"SLURM_STEP_ID", "0"},
                                      {"SLURM_STEP_NODELIST", "127.0.0.[1-2,5],localhost"}}
                 : scoped_environment{{"RANK", std::to_string(rank)},
                                      {"WORLD_SIZE", "2"},
                                      {"MASTER_ADDR", "localhost"},
                                      {"MASTER_PORT", number}};
    hvcore::communicator<hvcore::gloo_backend> comm;
    expect(comm.rank() == rank && comm.local_size() == 2);
    expect_to_work(comm);
  });
}

TEST_CASE("a missing rank is named to all the others", "[sleeps]") {
  const std::string address = free_address();
  const int missing = GENERATE(0, 2);
  run_processes(4, [&](int rank) {
    if (rank != missing) {
      expect_error<hvcore::timeout_error>(
          [&] {
            return connect_group(at_address(address, rank, 4),
                                 {.start_timeout = hvcore::seconds(2)});
          },
          {"for rank " + std::to_string(missing) + " to start", "HVCORE_START_TIMEOUT"});
    }
  });
}

TEST_CASE("what a killed run left in the directory is not used") {
  const scratch_file directory("stale");
  {
    const hvcore::detail::child_process earlier(
        [&] { return connect_group(in_directory(directory, 0, 2)).rank(); });
    await([&] { return has_files(directory); });
  }
  REQUIRE(has_files(directory));
  run_processes(2, [&](int rank) {
    std::this_thread::sleep_for(std::chrono::milliseconds(rank == 0 ? 200 : 0));
    connect_twice(in_directory(directory, rank, 2));
  });
}

TEST_CASE("connections from other programs and other jobs are rejected") {
  using hvcore::detail::tcp_connection;
  const int port = free_port();
  const std::string address = "127.0.0.1:" + std::to_string(port);
  run_processes(2, [&](int rank) {
    std::vector<tcp_connection> outsiders;
    if (rank == 1) {
      hvcore::network_group other = at_address(address, 1, 2);
      other.job = "other";
      expect_error<hvcore::mismatch_error>([&] { return connect_group(other); }, {"another job"});
      const auto root = hvcore::detail::ip_address::resolve("127.0.0.1")[0].with_port(port);
      outsiders.emplace_back(root);  // This connection never sends anything.
      tcp_connection& browser = outsiders.emplace_back(root);
      browser.send("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
      await([&] { return !browser.receive() && browser.has_ended(); });
    }
    log_capture log;
    auto comm = connect_group(at_address(address, rank, 2), {.log = log.sink()});
    expect_to_work(comm);
    if (rank == 0) {
      expect_mentions(log.lines().at(0), {"turned away 2 connections"});
    }
  });
}

TEST_CASE("ranks that disagree on the size are told") {
  const std::string address = free_address();
  run_processes(2, [&](int rank) {
    expect_error<hvcore::mismatch_error>(
        [&] { return connect_group(at_address(address, rank, 2 + rank)); },
        {"rank 1 expects a group of 3"});
  });
}

TEST_CASE("a group that cannot form is rejected, with the cause") {
  const auto expect_rejected = [](const hvcore::network_group& group, std::string_view cause) {
    expect_error<hvcore::error>([&] { return connect_group(group); }, {cause});
  };
  for (const char* address : {"localhost", "localhost:0", "localhost:http", "::1:29600", ":1"}) {
    expect_rejected(at_address(address, 0, 2), "expected a host and a port");
  }
  expect_rejected(at_address("localhost:1", 2, 2), "rank 2 is not in a group of 2");
  expect_rejected(at_address("localhost:1", 0, 4097), "1 to 4096 ranks");
  expect_rejected({.size = 2, .job = "test"}, "exactly one way to meet");
  expect_rejected({.size = 2, .address = "localhost:1"}, "needs a job name");
  expect_rejected({.size = 2, .job = "test", .directory = "/dev/null/d", .interface = "lo"},
                  "cannot write in the directory");
  expect_rejected({.size = 2, .job = "test", .directory = "/dev/null/d", .interface = "eht0"},
                  "those that are up are: lo");
}

TEST_CASE("addresses are read as people write them") {
  using namespace hvcore::detail::bootstrap;
  for (const char* given : {"node1:29600", " node1 : 29600\r\n", "tcp://node1:29600"}) {
    CHECK(parse_address(given).host == "node1");
    CHECK(parse_address(given).port == 29600);
  }
  CHECK(parse_address("[fd00::1]:1").host == "fd00::1");
}

TEST_CASE("Slurm's lists of nodes are expanded") {
  using hvcore::detail::slurm::node_list;
  using names = std::vector<std::string>;
  CHECK(node_list::expand("gpu[09-10,012]-ib,login1", 9) ==
        names{"gpu09-ib", "gpu10-ib", "gpu012-ib", "login1"});
  CHECK(node_list::expand("r[1-2]n[9-10]", 9) == names{"r1n9", "r1n10", "r2n9", "r2n10"});
  CHECK(node_list::expand("n[0-4000000000],other", 2) == names{"n0", "n1"});
  for (const char* malformed : {"n[1-", "n[2-1]", "n]", "n[a]"}) {
    expect_error<hvcore::usage_error>([&] { return node_list::expand(malformed, 9); }, {malformed});
  }
}

TEST_CASE("rank 0 takes another port if another program has the first") {
  const std::string job = own_job();
  const int port = hvcore::detail::bootstrap::ports_for_job(job).front();
  const hvcore::detail::tcp_listener silent(
      hvcore::detail::ip_address::resolve("127.0.0.1")[0].with_port(port));
  run_processes(2, [&](int rank) {
    const scoped_environment launch{
        {"RANK", std::to_string(rank)}, {"WORLD_SIZE", "2"}, {"LOCAL_WORLD_SIZE", "2"},
        {"MASTER_ADDR", "127.0.0.1"},   {"HVCORE_JOB", job}, {"HVCORE_SECRET", "sesame"}};
    hvcore::communicator<hvcore::gloo_backend> comm;
    expect_to_work(comm);
  });
  // The other program has been sent a hello, but not the secret.
  hvcore::detail::tcp_connection visit = silent.accept();
  CHECK(visit.receive());
  CHECK(!visit.receive());
}

TEST_CASE("only ranks with the job's secret are admitted") {
  on_each_shrinking_backend([](const auto& connect) {
    run_processes(2, [&](int rank) {
      for (const char* wrong : {"", "sesam", "sesame!", "SESAME"}) {
        if (const scoped_environment guess{{"HVCORE_SECRET", wrong}}; rank == 1) {
          const auto problem = expect_error<hvcore::mismatch_error>(
              [&] { return connect(1, 2, {}); }, {"HVCORE_SECRET"});
          expect(std::string_view(problem.what()).find("sesam") == std::string_view::npos);
        }
      }
      const scoped_environment secret{{"HVCORE_SECRET", rank == 0 ? "sesame" : "'sesame'\r"}};
      auto comm = connect(rank, 2, {.log_level = hvcore::log_level::off});
      expect_to_work(comm);
    });
  });
}

// The sanitizers need file descriptors of their own.
#if !defined(HVCORE_TEST_SANITIZED)
TEST_CASE("a split without file descriptors fails on all ranks, and can be repeated") {
  on_each_shrinking_backend([](const auto& connect) {
    run_processes(3, [&](int rank) {
      auto comm = connect(rank, 3, {});
      expect_set_up_to_survive(comm, 0, [&] { return comm.split(0); });
    });
  });
}
#endif

TEST_CASE("jobs with one name look for different ranks 0 if their ports or job steps differ") {
  const auto look = [](const char* port) {
    const scoped_environment launch{{"HVCORE_RANK", "1"},
                                    {"HVCORE_SIZE", "2"},
                                    {"HVCORE_JOB", "same"},
                                    {"MASTER_PORT", port},
                                    {"SLURM_STEP_ID", "1"},
                                    {"SLURM_STEP_NODELIST", "n[3-4]"},
                                    {"SLURM_JOB_NODELIST", "n[1-4]"}};
    hvcore::detail::bootstrap::root_location root;
    const std::string job = network_group_from_environment(root).job;
    CHECK(root.hosts == std::vector<std::string>{"n3", "n4"});
    return job;
  };
  CHECK(look("29500") != look("29600"));
}
