// One rank of a fault-injection trial. It trains elastically and checks every result that it gets.
#pragma once

#include <fcntl.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <hvcore/backends/any.hpp>
#include <hvcore/detail/os/file.hpp>
#include <hvcore/elastic.hpp>

#include "hosts/faults/plan.hpp"
#include "hosts/faults/send_hook.hpp"
#include "support/expect.hpp"
#include "support/scoped_environment.hpp"

namespace faults {

using clock = std::chrono::steady_clock;

/// The ranks share this memory with the process that injects the faults. Arrays are indexed by
/// rank.
struct shared_status {
  std::array<std::atomic<phase>, max_ranks> phases;
  std::array<std::atomic<clock::time_point>, max_ranks> first_error_at;
  /// This has a bit for each member of the group that the rank finished in. It is 0 until then.
  std::array<std::atomic<unsigned>, max_ranks> finished_with;
  std::array<std::array<char, 400>, max_ranks> last_error;
  std::array<std::atomic<int>, max_ranks> attempts;    ///< How often the rank has begun to train.
  std::array<std::atomic<bool>, max_ranks> has_state;  ///< A newcomer has it once it has loaded it.
  std::atomic<bool> timed_out;  ///< It is set if any rank's first error was a timeout.
  std::atomic<bool> may_finish;
  std::array<std::atomic<bool>, max_ranks> must_leave;
  std::array<std::atomic<bool>, max_ranks> has_left;
  std::atomic<bool> has_repeated_step;
};

class rank_process {
  using communicator = hvcore::communicator<hvcore::any_backend>;

 public:
  rank_process(const plan& job, int rank, shared_status& status)
      : job_(job), id_(rank), status_(status) {
    state_.track("step", step_);
    state_.track("sum", sum_);
    status_.has_state[id_] = !is_newcomer();
    state_.track(
        "witness", [] { return std::string(); },
        [this](std::string_view /*bytes*/) { status_.has_state[id_] = true; });
  }

  /// Throws if the rank gets a wrong result or the wrong kind of error, or leaks a resource.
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
    } catch (const hvcore::left_job&) {
      status_.has_left[id_] = true;
    } catch (const hvcore::backend_error& problem) {
      if (!can_grow()) {
        throw;
      }
      note(problem);  // The rank was left out of a resize, or has given up as a newcomer.
    }
    // A thread that has been joined may be listed for a moment longer.
    for (int look = 0; look < 1000 && resources_held() != before; ++look) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    test::expect_equal(resources_held(), before);
  }

 private:
  static constexpr std::size_t rows = 60;

  /// Counts the process's descriptors, threads and mappings of shared memory.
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

  [[nodiscard]] bool can_grow() const { return job_.first_ranks != 0; }
  [[nodiscard]] bool is_newcomer() const { return can_grow() && id_ >= job_.first_ranks; }

  void enter(phase next) { status_.phases[id_] = next; }

  void note(const hvcore::error& problem) {
    std::snprintf(status_.last_error[id_].data(), status_.last_error[id_].size(), "%s",
                  problem.what());
    if (status_.first_error_at[id_].load() == clock::time_point()) {
      status_.first_error_at[id_] = clock::now();
      if (dynamic_cast<const hvcore::timeout_error*>(&problem) != nullptr) {
        status_.timed_out = true;
      }
    }
  }

  void train_elastically() {
    const bool is_one_host = job_.backend == hvcore::backend_kind::shm;
    const char* const scope = is_one_host ? "host" : "network";
    const char* const hosts = is_one_host ? "127.0.0.1" : "10.0.0.1,10.0.0.2,10.0.0.3";
    const test::scoped_environment launch{
        {"HVCORE_RANK", std::to_string(id_)},
        {"HVCORE_SIZE", std::to_string(can_grow() ? job_.first_ranks : job_.size())},
        {"HVCORE_JOB", "faults"},
        {"HVCORE_ADDRESS", "10.0.0.1:29600"},
        {"HVCORE_GROWTH", can_grow() ? scope : ""},
        {"HVCORE_SECRET", can_grow() ? "faults" : ""},
        {"HVCORE_JOB_HOSTS", is_newcomer() ? hosts : ""},
        {"HVCORE_ELASTIC_TIMEOUT", "8"}};
    // This rank must still be waiting when its link comes back, since that is the dangerous case.
    const fault* aimed = job_.aimed_at(id_);
    const bool is_cut_victim = aimed != nullptr && aimed->kind == fault_kind::cut;
    enter(phase::start_up);
    communicator comm(hvcore::any_backend(job_.backend),
                      {.timeout = hvcore::seconds(is_cut_victim ? 6 : 1),
                       .start_timeout = hvcore::seconds(1),
                       .background_thread = job_.background_thread,
                       .log_level = hvcore::log_level::off});
    const auto take_aim = [&] {
      if (aimed != nullptr) {
        messages_until_stop = std::exchange(aimed, nullptr)->at_message;
      }
    };
    const auto attempt = [&](communicator& current) {
      messages_until_stop = 0;
      ++status_.attempts[id_];
      try {
        return train(current);
      } catch (const hvcore::error& problem) {
        take_aim();
        note(problem);
        enter(phase::recovery);
        throw;
      } catch (const hvcore::detail::resize_interrupt&) {
        take_aim();
        throw;
      }
    };
    hvcore::elastic_options options;
    if (can_grow()) {
      options.should_leave = [&] { return status_.must_leave[id_].load(); };
    }
    if (is_newcomer()) {
      take_aim();
    }
    status_.finished_with[id_] = hvcore::run_elastic(comm, state_, attempt, options);
  }

  unsigned train(communicator& comm) {
    unsigned members = 1U << id_;
    comm.allreduce(hvcore::tensor_view(&members, {}), {.name = "members"});
    test::expect_equal(std::popcount(members), comm.size());
    if (step_ < furthest_step_) {
      status_.has_repeated_step = true;
    }
    hvcore::fusion_buffer buffer = comm.make_fusion_buffer(4 << 20);
    const hvcore::tensor_view<unsigned> fused = buffer.allocate<unsigned>(300'000);
    std::vector<unsigned> own(300'000);
    for (int good_steps = 0; good_steps < 3;) {
      enter(phase::idle);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      enter(phase::negotiation);
      sum_rows_in_any_order(comm);
      transfer(comm, step_ % 2 == 0 ? fused : hvcore::tensor_view(own), members);
      pass_round_the_ring(comm);
      scan_gather_and_scatter(comm);
      furthest_step_ = ++step_;
      if (step_ % 2 == 0) {
        state_.commit();
      }
      int may_finish = status_.may_finish ? 1 : 0;
      comm.allreduce(hvcore::tensor_view(&may_finish, {}), {.op = hvcore::reduce_op::min});
      good_steps += may_finish;
    }
    return members;
  }

  /// Whichever ranks have been lost, `sum_` must include every row of every step exactly once.
  void sum_rows_in_any_order(communicator& comm) {
    const hvcore::row_range share = hvcore::shard_rows(rows, comm.rank(), comm.size());
    std::array<std::uint64_t, rows> values{};
    std::iota(&values[share.first], &values[share.first] + share.count, step_ * rows + share.first);
    std::vector<hvcore::request> requests;
    for (std::size_t index = 0; index < rows; ++index) {
      const std::size_t row = (index + share.first) % rows;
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

  /// Sends a short and a long message to the next rank.
  void pass_round_the_ring(communicator& comm) const {
    const int previous = (comm.rank() + comm.size() - 1) % comm.size();
    const auto value_of = [&](int rank) { return step_ * max_ranks + rank; };
    for (const std::size_t count : {3, 70'000}) {
      const std::vector<std::uint64_t> sent(count, value_of(comm.rank()));
      hvcore::request sending =
          comm.send_async(hvcore::tensor_view(sent), (comm.rank() + 1) % comm.size());
      const auto received = comm.recv<std::uint64_t>(previous);
      sending.wait();
      const std::span values(received.values.data(), received.values.size());
      test::expect_equal(std::ranges::count(values, value_of(previous)), count);
    }
  }

  /// The ranks count themselves, and rank 0 hands each its own count back.
  static void scan_gather_and_scatter(communicator& comm) {
    std::vector<int> counts(20'000, 1);
    comm.scan(hvcore::tensor_view(counts));
    const hvcore::tensor<int> all = comm.gather(hvcore::tensor_view(counts));
    const hvcore::tensor<int> own = comm.scatter(all.view());
    test::expect_equal(std::count(own.data(), own.data() + own.size(), comm.rank() + 1),
                       counts.size());
  }

  const plan& job_;
  int id_;
  shared_status& status_;
  hvcore::elastic_state state_;
  std::uint64_t step_ = 0;
  std::uint64_t sum_ = 0;
  std::uint64_t furthest_step_ = 0;
};

}  // namespace faults
