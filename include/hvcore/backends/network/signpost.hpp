#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include <hvcore/backends/network/door.hpp>
#include <hvcore/backends/network/group.hpp>
#include <hvcore/platform/process.hpp>

namespace hvcore::detail::network {

/// Where rank 0 listens, and what it wants to hear.
struct directions {
  ip_address address;
  std::uint64_t key = 0;
};

/// The three ways for the other ranks to find rank 0. A file or a function passes on a key that is
/// new each time, so what an earlier run left behind leads nowhere.
class signpost {
 public:
  explicit signpost(const network_group& group)
      : group_(group), job_key_(hasher().add(group.job).value()) {
    if (!group.directory.empty()) {
      file_ = std::filesystem::path(group.directory) / concat({"hvcore-", job_key_}).str();
    }
  }

  signpost(const signpost&) = delete;
  signpost& operator=(const signpost&) = delete;
  ~signpost() { take_down(); }

  /// For rank 0: opens its door, makes that known, and returns the key.
  std::uint64_t put_up(door& entrance) {
    if (!group_.address.empty()) {
      entrance = door(listening_address());
      return job_key_;
    }
    entrance = door(address_of_interface(group_.interface));
    const std::uint64_t key = random_token();
    const std::string line =
        concat({entrance.address().host(), " ", entrance.address().port(), " ", key, "\n"}).str();
    if (group_.allgather) {
      ask_function(line);
    } else {
      write_file(line);
    }
    return key;
  }

  void take_down() {
    if (std::error_code ignored; std::exchange(is_written_, false)) {
      std::filesystem::remove(file_, ignored);
    }
  }

  /// For the other ranks: the places to try. They may change, or be none yet.
  std::vector<directions> read() {
    if (!group_.address.empty()) {
      const host_and_port given = parse_address(group_.address);
      std::vector<directions> places;
      for (const ip_address& each : ip_address::resolve(given.host)) {
        places.push_back({each.with_port(given.port), job_key_});
      }
      return places;
    }
    if (group_.allgather) {
      answer_ = answer_.empty() ? ask_function("-") : answer_;
      return parse(std::istringstream(answer_));
    }
    return parse(std::ifstream(file_));
  }

  /// Whether what read() gives may be an earlier run's.
  [[nodiscard]] bool may_be_stale() const { return !file_.empty(); }

  [[nodiscard]] text describe() const {
    if (group_.allgather) {
      return "the address that it gave";
    }
    return in_quotes(file_.empty() ? group_.address : file_.string());
  }

 private:
  static std::vector<directions> parse(std::istream&& line) {
    std::string host;
    int port = 0;
    std::uint64_t key = 0;
    std::vector<directions> places;
    if (line >> host >> port >> key) {
      for (const ip_address& each : ip_address::resolve(host, AI_NUMERICHOST)) {
        places.push_back({each.with_port(port), key});
      }
    }
    return places;
  }

  /// A host's own name often stands for a loopback address there alone, so a name means them all.
  [[nodiscard]] ip_address listening_address() const {
    const host_and_port given = parse_address(group_.address);
    const std::vector<ip_address> found = ip_address::resolve(given.host);
    if (found.empty()) {
      raise<backend_error>({"cannot find the host of ", in_quotes(group_.address)});
    }
    const ip_address first = found.front().with_port(given.port);
    const bool is_exact = first.host() == given.host || given.host == "localhost";
    return is_exact && first.is_loopback() ? first : first.wildcard();
  }

  /// Returns rank 0's.
  std::string ask_function(const std::string& own) const {  // NOLINT(*-nodiscard)
    const std::vector<std::string> all = group_.allgather(own);
    if (all.size() != static_cast<std::size_t>(group_.size) ||
        all[static_cast<std::size_t>(group_.rank)] != own ||
        parse(std::istringstream(all.front())).empty()) {
      raise<usage_error>({"the allgather function must return the strings of all ", group_.size,
                          " ranks, in rank order; it returned ", all.size(), " others"});
    }
    return all.front();
  }

  void write_file(const std::string& line) {
    const std::filesystem::path draft = file_.string() + concat({".", random_token()}).str();
    std::error_code problem;
    std::filesystem::create_directories(file_.parent_path(), problem);
    if (!problem && !(std::ofstream(draft) << line << std::flush)) {
      problem = {errno, std::generic_category()};
    }
    if (!problem) {
      std::filesystem::rename(draft, file_, problem);
    }
    if (problem) {
      raise<backend_error>({"cannot write in the directory (HVCORE_RENDEZVOUS_DIR) ",
                            in_quotes(group_.directory), ": ", problem.message()});
    }
    is_written_ = true;
  }

  const network_group& group_;
  std::uint64_t job_key_;
  std::filesystem::path file_;
  bool is_written_ = false;
  std::string answer_;
};

}  // namespace hvcore::detail::network
