// A small launcher of a job that can grow. It uses only the variables and files of docs/growth.md.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include <hvcore/detail/os/child_process.hpp>
#include <hvcore/error.hpp>

#include "support/expect.hpp"
#include "support/scratch_file.hpp"

namespace test {

/// Numbers its processes in the order in which it starts them, and kills them when it is destroyed.
class growing_job {
 public:
  using variables = std::map<std::string, std::string>;

  /// Each process runs `body(number)` with the `common` variables, which override the defaults.
  /// A wait for a process fails after `timeout`.
  growing_job(variables common, std::function<void(int)> body,
              std::chrono::minutes timeout = std::chrono::minutes(1))
      : common_(std::move(common)), body_(std::move(body)), timeout_(timeout) {
    common_.insert({{"HVCORE_GROWTH", "host"},
                    {"HVCORE_JOB", files_.path().string()},
                    {"HVCORE_SECRET", "the secret"},
                    {"HVCORE_LOG_LEVEL", "error"}});
    std::filesystem::create_directory(files_.path());
  }

  /// Starts the first ranks.
  void start(int size) {
    for (int rank = 0; rank < size; ++rank) {
      add({{"HVCORE_RANK", std::to_string(rank)}, {"HVCORE_SIZE", std::to_string(size)}});
    }
  }

  /// Starts a newcomer, and returns its number. Its `own` variables override the common ones.
  int add_newcomer(variables own = {}) {
    own.emplace("HVCORE_JOB_HOSTS", "127.0.0.1");
    return add(std::move(own));
  }

  void ask_to_leave(int number) const { std::ofstream(file(number, "leave")).close(); }

  [[nodiscard]] hvcore::detail::child_process& process(int number) {
    return processes_.at(static_cast<std::size_t>(number));
  }

  void send_signal(int number, int signal) {
    if (!process(number).has_ended()) {
      ::kill(process(number).pid(), signal);
    }
  }

  /// Returns the status file of a process. If the process has failed, the last line is its error.
  [[nodiscard]] std::string status(int number) const {
    std::ifstream lines(file(number, "status"));
    return {std::istreambuf_iterator<char>(lines), {}};
  }

  [[nodiscard]] bool has_said(int number, std::string_view text) const {
    return status(number).find(text) != std::string::npos;  // NOLINT(*-contains)
  }

  /// Waits until the status file of a process contains `text`.
  void await_status(int number, std::string_view text, const where& at = where::current()) const {
    await_for(number, [&] { return has_said(number, text); }, at);
  }

  /// Waits until a process has ended, and returns whether its status is 0.
  [[nodiscard]] bool succeeds(int number, const where& at = where::current()) {
    await_for(number, [&] { return process(number).has_ended(); }, at);
    return process(number).status() == 0;
  }

 private:
  [[nodiscard]] std::string file(int number, const std::string& kind) const {
    return files_.path() / (kind + std::to_string(number));
  }

  int add(variables own) {
    const int number = static_cast<int>(processes_.size());
    own.insert({{"HVCORE_STATUS_FILE", file(number, "status")},
                {"HVCORE_LEAVE_FILE", file(number, "leave")}});
    own.insert(common_.begin(), common_.end());
    processes_.emplace_back([&] { return run(number, own); });
    return number;
  }

  [[nodiscard]] int run(int number, const variables& own) const try {
    for (const auto& [name, value] : own) {
      ::setenv(name.c_str(), value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): one thread.
    }
    body_(number);
    return 0;
  } catch (const hvcore::left_job&) {
    return 0;
  } catch (const std::exception& problem) {
    std::ofstream(file(number, "status"), std::ios::app) << "error " << problem.what() << "\n";
    return 1;
  }

  void await_for(int number, const std::function<bool()>& holds, const where& at) const {
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    while (!holds()) {
      if (std::chrono::steady_clock::now() > deadline) {
        fail("process " + std::to_string(number) + " is stuck after:\n" + status(number), at);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }

  scratch_file files_{"growing-job"};
  variables common_;
  std::function<void(int)> body_;
  std::chrono::minutes timeout_;
  std::deque<hvcore::detail::child_process> processes_;
};

}  // namespace test
