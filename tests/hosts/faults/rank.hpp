// One rank of a job that is to be harmed. It checks every result that it is given.
#pragma once

#include <fcntl.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include <hvcore/backends/any.hpp>
#include <hvcore/elastic.hpp>

#include "hosts/faults/plan.hpp"
#include "support/expect.hpp"
#include "support/scoped_environment.hpp"

namespace faults {

using clock = std::chrono::steady_clock;

/// Shared between the ranks and the process that harms them.
struct bulletin {
  std::array<std::atomic<phase>, most_ranks> phases;
  std::array<std::atomic<clock::time_point>, most_ranks> first_error_at;
  std::array<std::atomic<unsigned>, most_ranks> finished_with;  ///< A bit for each rank, or 0.
  std::array<std::array<char, 400>, most_ranks> last_error;
  std::atomic<bool> timed_out;  ///< As some rank's first error.
  std::atomic<bool> may_finish;
};

class rank_process {
  using communicator = hvcore::communicator<hvcore::any_backend>;

 public:
  rank_process(const plan& job, int rank, bulletin& board) : job_(job), id_(rank), board_(board) {
    state_.track("step", step_);
    state_.track("sum", sum_);
  }

  /// Throws at a wrong result, a wrong kind of error or a leak.
  void run() {
    const std::string host = "/run/netns/h" + std::to_string(job_.hosts[id_]);
    const hvcore::detail::file_descriptor network(::open(host.c_str(), O_RDONLY | O_CLOEXEC));
    test::expect(::setns(network.get(), CLONE_NEWNET) == 0);
    const std::size_t before = resources_held();
    try {
      train_elastically();
    } catch (const hvcore::peer_error& problem) {
      note(problem);
    } catch (const hvcore::timeout_error& problem) {
      note(problem);
    }
    // A thread that has been joined may be listed for a moment longer.
    for (int look = 0; look < 1000 && resources_held() != before; ++look) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    test::expect_equal(resources_held(), before);
  }

 private:
  static constexpr std::size_t rows = 60;

  /// Descriptors, threads and mappings of shared memory.
  static std::size_t resources_held() {
    std::size_t count = 0;
    for (const char* list : {"/proc/self/fd", "/proc/self/task"}) {
      count += std::distance(std::filesystem::directory_iterator(list), {});
    }
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      count += line.find("memfd:") != std::string::npos ? 1 : 0;
    }
    return count;
  }

  void enter(phase next) { board_.phases[id_] = next; }

  void note(const hvcore::error& problem) {
    std::snprintf(board_.last_error[id_].data(), board_.last_error[id_].size(), "%s",
                  problem.what());
    if (board_.first_error_at[id_].load() == clock::time_point()) {
      board_.first_error_at[id_] = clock::now();
      if (dynamic_cast<const hvcore::timeout_error*>(&problem) != nullptr) {
        board_.timed_out = true;
      }
    }
  }

  void train_elastically() {
    const test::scoped_environment launch{{"HVCORE_RANK", std::to_string(id_)},
                                          {"HVCORE_SIZE", std::to_string(job_.size())},
                                          {"HVCORE_JOB", "faults"},
                                          {"HVCORE_ADDRESS", "10.0.0.1:29600"}};
    enter(phase::start_up);
    communicator comm(hvcore::any_backend(job_.backend),
                      {.timeout = hvcore::seconds(1),
                       .start_timeout = hvcore::seconds(1),
                       .background_thread = job_.background_thread,
                       .log_level = hvcore::log_level::off});
    board_.finished_with[id_] = hvcore::run_elastic(comm, state_, [&](communicator& current) {
      try {
        return train(current);
      } catch (const hvcore::error& problem) {
        note(problem);
        enter(phase::recovery);
        throw;
      }
    });
  }

  unsigned train(communicator& comm) {
    unsigned members = 1U << id_;
    comm.allreduce(hvcore::tensor_view(&members, {}), {.name = "members"});
    test::expect_equal(std::popcount(members), comm.size());
    hvcore::fusion_buffer buffer = comm.make_fusion_buffer(4 << 20);
    const hvcore::tensor_view<unsigned> fused = buffer.allocate<unsigned>(300'000);
    std::vector<unsigned> own(300'000);
    for (int good_steps = 0; good_steps < 3;) {
      enter(phase::idle);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      enter(phase::negotiation);
      sum_rows_in_any_order(comm);
      transfer(comm, step_ % 2 == 0 ? fused : hvcore::tensor_view(own), members);
      if (++step_ % 2 == 0) {
        state_.commit();
      }
      int may_finish = board_.may_finish ? 1 : 0;
      comm.allreduce(hvcore::tensor_view(&may_finish, {}), {.op = hvcore::reduce_op::min});
      good_steps += may_finish;
    }
    return members;
  }

  /// Whoever has been lost, `sum_` must cover every row of every step once.
  void sum_rows_in_any_order(communicator& comm) {
    const hvcore::row_range share = hvcore::shard_rows(rows, comm.rank(), comm.size());
    std::array<std::uint64_t, rows> values{};
    std::iota(&values[share.first], &values[share.first] + share.count, step_ * rows + share.first);
    std::vector<hvcore::request> requests;
    for (std::size_t turn = 0; turn < rows; ++turn) {
      const std::size_t row = (turn + share.first) % rows;
      requests.push_back(comm.allreduce_async(hvcore::tensor_view(&values[row], {}),
                                              {.name = "row " + std::to_string(row)}));
    }
    hvcore::wait_all(requests);
    sum_ = std::accumulate(values.begin(), values.end(), sum_);
    const std::uint64_t seen = (step_ + 1) * rows;
    test::expect_equal(sum_, seen * (seen - 1) / 2);
  }

  void transfer(communicator& comm, const hvcore::tensor_view<unsigned>& array, unsigned members) {
    const auto factor = [&](std::size_t index) { return static_cast<unsigned>(index + step_); };
    for (std::size_t index = 0; index < array.size(); ++index) {
      array.data()[index] = factor(index) << id_;
    }
    enter(phase::transfer);
    comm.allreduce(array, {.name = "large"});
    for (std::size_t index = 0; index < array.size(); ++index) {
      test::expect_equal(array.data()[index], factor(index) * members);
    }
  }

  const plan& job_;
  int id_;
  bulletin& board_;
  hvcore::elastic_state state_;
  std::uint64_t step_ = 0;
  std::uint64_t sum_ = 0;
};

}  // namespace faults
