// Tests the rendezvous on shared memory, and the ways in which it can fail.

#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <set>
#include <string>
#include <vector>

#include <hvcore/detail/backends/shm/region.hpp>
#include <hvcore/detail/os/child_process.hpp>
#include <hvcore/detail/os/local_socket.hpp>
#include <hvcore/detail/support/hash.hpp>

#include "support/ranks.hpp"

using namespace test;
using hvcore::tensor_view;

namespace {

/// Starts a thread that joins `group` and makes one allreduce.
std::future<void> start_rank(const hvcore::shm_group& group, const hvcore::config& settings = {}) {
  return std::async(std::launch::async, [=] {
    communicator comm(hvcore::shm_backend(group), settings);
    int one = 1;
    comm.allreduce(tensor_view(&one, {}));
    expect_equal(one, group.size);
  });
}

std::string socket_of(uid_t user, const std::string& job) {
  const std::uint64_t digest = hvcore::detail::hasher().add(job).value();
  return "hvcore/" + std::to_string(user) + "/" + std::to_string(digest);
}

bool is_listening(const std::string& name) {
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    if (line.ends_with(name)) {
      return true;
    }
  }
  return false;
}

}  // namespace

TEST_CASE("the ranks' parts of a region are whole pages, and never whole megabytes apart") {
  const std::size_t page = hvcore::detail::page_size();
  for (const std::size_t size : {page, 1UL << 19, 1UL << 20, 256UL << 20, (1UL << 30) + page}) {
    const std::size_t stride = hvcore::detail::shm::stride_for_parts(size);
    CHECK(stride >= size);
    CHECK(stride - size < std::min(size, 2UL << 20));
    CHECK(stride % page == 0);
    CHECK(stride % (1 << 20) != 0);
  }
}

TEST_CASE("ranks connect in any order") {
  auto second = start_rank({1, 2, own_job()});
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  CHECK_NOTHROW(start_rank({0, 2, own_job()}).get());
  CHECK_NOTHROW(second.get());
}

TEST_CASE("a rank that never starts is named", "[sleeps]") {
  const int missing = GENERATE(0, 2);
  const hvcore::config settings{.start_timeout = hvcore::seconds(1)};
  std::array ranks{start_rank({2 - missing, 3, own_job()}, settings),
                   start_rank({1, 3, own_job()}, settings)};
  for (std::future<void>& rank : ranks) {
    CHECK_NOTHROW(expect_error<hvcore::timeout_error>(
        [&] { rank.get(); }, {"for rank " + std::to_string(missing), "HVCORE_START_TIMEOUT"}));
  }
}

TEST_CASE("two jobs with one name are an error on both") {
  std::array ranks{start_rank({0, 2, own_job()}), start_rank({1, 3, own_job()})};
  for (std::future<void>& rank : ranks) {
    CHECK_NOTHROW(expect_error<hvcore::mismatch_error>([&] { rank.get(); }, {"HVCORE_JOB"}));
  }
}

TEST_CASE("settings that must agree are compared") {
  std::array ranks{start_rank({0, 2, own_job()}, {.cache_capacity = 5}),
                   start_rank({1, 2, own_job()}, {.cache_capacity = 6})};
  for (std::future<void>& rank : ranks) {
    CHECK_NOTHROW(expect_error<hvcore::mismatch_error>(
        [&] { rank.get(); }, {"HVCORE_CACHE_CAPACITY", "5 on rank 0, 6 on rank 1"}));
  }
}

TEST_CASE("a connection that is not a rank does no harm") {
  const std::string name = socket_of(::geteuid(), own_job());
  auto first = start_rank({0, 2, own_job()});
  await([&] { return is_listening(name); });
  const auto silent = hvcore::detail::local_socket::connect(name);
  hvcore::detail::local_socket::connect(name).send("GET / HTTP/1.0");
  CHECK_NOTHROW(start_rank({1, 2, own_job()}).get());
  CHECK_NOTHROW(first.get());
}

TEST_CASE("another user can neither join a group nor lead one", "[root]") {
  const std::string job = own_job();
  const std::string name = socket_of(::geteuid(), job);
  const bool other_user_listens = GENERATE(false, true);
  const shared<std::atomic<int>> stage;
  const auto as_other_user = [&] {
    using hvcore::detail::local_socket;
    expect(::seteuid(::geteuid() + 1) == 0);
    local_socket socket = other_user_listens ? local_socket::listen(name) : local_socket();
    await([&] { return socket || (socket = local_socket::connect(name)); });
    if (!other_user_listens) {
      const std::array hello{hvcore::detail::protocol_version, 1, 2};
      socket.send("h" + std::string(reinterpret_cast<const char*>(hello.data()), sizeof(hello)));
    }
    ++*stage;
    await([&] { return *stage == 2; });
  };
  run_ranks(2, [&](communicator& comm) {
    if (comm.rank() == 1) {
      return as_other_user();
    }
    if (other_user_listens) {
      await([&] { return *stage == 1; });
      expect_error<hvcore::backend_error>([&] { start_rank({1, 2, job}).get(); }, {"another user"});
    } else {
      auto leader = start_rank({0, 2, job}, {.start_timeout = hvcore::seconds(1)});
      expect_error<hvcore::timeout_error>([&] { leader.get(); }, {"for rank 1"});
      await([&] { return *stage == 1; });
    }
    ++*stage;
  });
}

TEST_CASE("too little memory is an error on every rank, and nothing is lost") {
  run_ranks(3, [](communicator& comm) {
    const rlimit small{.rlim_cur = 1 << 20, .rlim_max = 1 << 20};
    expect(comm.rank() != 0 || ::setrlimit(RLIMIT_FSIZE, &small) == 0);
    expect_error<hvcore::resource_error>([&] { return comm.make_fusion_buffer(1 << 19); },
                                         {"1572864 bytes of shared memory are needed"});
    expect_equal(comm.make_fusion_buffer(4096).capacity(), 4096);
  });
}

TEST_CASE("killed ranks leave nothing, and the job's name can be used again") {
  const std::string job = own_job();
  for (int trial = 0; trial < 20; ++trial) {
    const bool in_start_up = trial % 2 == 0;
    const shared<std::atomic<int>> connected;
    const auto rank_of = [&](int rank) {
      return [&, rank] {
        try {
          communicator comm(hvcore::shm_backend({rank, in_start_up ? 4 : 2, job}));
          const hvcore::fusion_buffer buffer = comm.make_fusion_buffer(1 << 20);
          // No shared mapping may have a name, or its memory would outlive the last process.
          std::ifstream maps("/proc/self/maps");
          for (std::string line; std::getline(maps, line);) {
            expect(line.find(" rw-s ") == std::string::npos || line.ends_with("(deleted)"));
          }
          ++*connected;
          return ::pause();
        } catch (const hvcore::peer_error&) {
          return 0;  // The ranks are killed one after the other, so the last may notice.
        }
      };
    };
    {
      const hvcore::detail::child_process first(rank_of(0));
      const hvcore::detail::child_process second(rank_of(1));
      await([&] {
        return in_start_up ? is_listening(socket_of(::geteuid(), job)) : *connected == 2;
      });
    }
    REQUIRE(!is_listening(socket_of(::geteuid(), job)));
  }
}
