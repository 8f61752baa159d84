// Publishes the address of rank 0, so that the other ranks can start the TCP rendezvous.
#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/network_address.hpp>
#include <hvcore/detail/bootstrap/network_group.hpp>
#include <hvcore/detail/bootstrap/root_location.hpp>
#include <hvcore/detail/os/local_socket.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/os/tcp.hpp>
#include <hvcore/detail/support/hash.hpp>

namespace hvcore::detail::bootstrap {

/// Where rank 0 listens, and the key that it expects in a hello.
struct root_endpoint {
  ip_address address;
  std::uint64_t key = 0;
};

/// Covers the three ways to find rank 0 that a network_group offers: a fixed address, a file in a
/// shared directory, and the user's allgather function. The last two also pass on a random key, so
/// a file that an earlier run left behind cannot make a rank join the wrong group.
class rendezvous_store {
 public:
  /// `root` stands for the group's address. Both arguments must outlive this object.
  rendezvous_store(const network_group& group, const root_location& root)
      : group_(group), root_(root), job_key_(hasher().add(group.job).value()) {
    if (!group.directory.empty()) {
      file_ = std::filesystem::path(group.directory) / concat({"hvcore-", job_key_});
    }
  }

  rendezvous_store(const rendezvous_store&) = delete;
  rendezvous_store& operator=(const rendezvous_store&) = delete;
  ~rendezvous_store() { withdraw(); }

  /// On rank 0, opens `listener` and makes its address known. Returns the key that the other ranks
  /// will send.
  std::uint64_t publish(tcp_listener& listener) {
    if (has_address()) {
      claim_job_name();
      listener = tcp_listener(listening_address(), root_.ports);
      return job_key_;
    }
    listener = tcp_listener(address_of_interface(group_.interface));
    const std::uint64_t key = random_token();
    const ip_address own = listener.own_address();
    const std::string line = concat({own.host(), " ", own.port(), " ", key, "\n"});
    if (group_.allgather) {
      call_allgather(line);
    } else {
      write_file(line);
    }
    return key;
  }

  /// Undoes publish(), except that the listener stays open.
  void withdraw() {
    name_lock_ = {};
    if (std::error_code ignored; std::exchange(is_written_, false)) {
      std::filesystem::remove(file_, ignored);
    }
  }

  /// Returns the number of places where rank 0 may be. The likeliest is number 0.
  [[nodiscard]] std::size_t candidates() const {
    return has_address() ? root_.hosts.size() * root_.ports.size() : 1;
  }

  /// On the other ranks, returns the endpoints of one candidate. The list may be empty until rank 0
  /// has started, and it may change between calls.
  std::vector<root_endpoint> look_up(std::size_t candidate) {
    if (has_address()) {
      const int port = root_.ports[candidate % root_.ports.size()];
      std::vector<root_endpoint> endpoints;
      for (const ip_address& each :
           ip_address::resolve(root_.hosts[candidate / root_.ports.size()])) {
        endpoints.push_back({each.with_port(port), job_key_});
      }
      return endpoints;
    }
    if (group_.allgather) {
      gathered_line_ = gathered_line_.empty() ? call_allgather("-") : gathered_line_;
      return parse(std::istringstream(gathered_line_));
    }
    // NFS remembers for up to a minute that a file was absent, unless its directory is opened.
    const file_descriptor directory(::open(group_.directory.c_str(), O_RDONLY | O_CLOEXEC));
    return parse(std::ifstream(file_));
  }

  /// Returns whether look_up() can only return this job's rank 0. It may otherwise return a guess,
  /// or the endpoint of an earlier run.
  [[nodiscard]] bool is_exact() const { return file_.empty() && candidates() == 1; }

  /// Returns the likeliest host of rank 0 if its name does not resolve at present, or else nothing.
  [[nodiscard]] std::string unresolved_host() const {
    return has_address() && ip_address::resolve(root_.hosts[0]).empty() ? root_.hosts[0] : "";
  }

  /// Says, for an error message, where the other ranks look for rank 0.
  [[nodiscard]] std::string describe() const {
    if (!has_address()) {
      return group_.allgather ? "the address that it gave" : in_quotes(file_.string());
    }
    std::string text = in_quotes(root_.hosts.front());
    append(text, {unresolved_host().empty() ? "" : " (a name that does not resolve)",
                  root_.hosts.size() > 1 ? " and the job's other hosts" : "", ", port "});
    for (std::size_t index = 0; index < root_.ports.size(); ++index) {
      append(text, {index == 0 ? "" : " or ", root_.ports[index]});
    }
    return text;
  }

 private:
  [[nodiscard]] bool has_address() const { return !root_.hosts.empty(); }

  /// Throws usage_error if a second job with the same name is starting on this host. Its rank 0
  /// would take the next port, and the ranks of the two jobs could then join the wrong one.
  void claim_job_name() {
    if (root_.ports.size() > 1) {
      name_lock_ = local_socket::listen(concat({"hvcore/root/", job_key_}));
      if (!name_lock_) {
        raise<usage_error>({"another rank 0 of the same job is starting on this host; two groups ",
                            "that start at once need different job names (HVCORE_JOB)"});
      }
    }
  }

  /// Reads a line of the form "HOST PORT KEY". The result is empty for anything else.
  static std::vector<root_endpoint> parse(std::istream&& line) {
    std::string host;
    int port = 0;
    std::uint64_t key = 0;
    std::vector<root_endpoint> endpoints;
    if (line >> host >> port >> key) {
      for (const ip_address& each : ip_address::resolve(host, AI_NUMERICHOST)) {
        endpoints.push_back({each.with_port(port), key});
      }
    }
    return endpoints;
  }

  /// Returns where rank 0 listens if the group has an address. On the host itself its name often
  /// resolves to loopback, which other hosts cannot reach, and in Kubernetes it may not resolve
  /// yet. So rank 0 listens on all interfaces, unless the user explicitly asked for loopback.
  [[nodiscard]] ip_address listening_address() const {
    const std::string& host = root_.hosts.front();
    const std::vector<ip_address> found =
        ip_address::resolve(host, host == "localhost" ? 0 : AI_NUMERICHOST);
    const bool is_local = !root_.may_span_hosts && !found.empty() && found.front().is_loopback();
    return is_local ? found.front() : ip_address::wildcard();
  }

  /// Calls the user's allgather function with `own`, and returns the string of rank 0.
  std::string call_allgather(const std::string& own) const {  // NOLINT(*-nodiscard)
    const std::vector<std::string> all = group_.allgather(own);
    if (all.size() != static_cast<std::size_t>(group_.size) ||
        all[static_cast<std::size_t>(group_.rank)] != own ||
        parse(std::istringstream(all.front())).empty()) {
      raise<usage_error>({"the allgather function must return the strings of all ", group_.size,
                          " ranks, in rank order; it returned ", all.size(), " others"});
    }
    return all.front();
  }

  /// Writes a temporary file and renames it, so that no rank can read half a line.
  void write_file(const std::string& line) {
    const std::filesystem::path temporary = file_.string() + concat({".", random_token()});
    std::error_code problem;
    std::filesystem::create_directories(file_.parent_path(), problem);
    if (!problem && !(std::ofstream(temporary) << line << std::flush)) {
      problem = {errno, std::generic_category()};
    }
    if (!problem) {
      std::filesystem::rename(temporary, file_, problem);
    }
    if (problem) {
      raise<backend_error>({"cannot write in the directory (HVCORE_RENDEZVOUS_DIR) ",
                            in_quotes(group_.directory), ": ", problem.message()});
    }
    is_written_ = true;
  }

  const network_group& group_;
  const root_location& root_;
  std::uint64_t job_key_;
  std::filesystem::path file_;
  bool is_written_ = false;
  local_socket name_lock_;
  std::string gathered_line_;  // What rank 0 passed to the allgather function.
};

}  // namespace hvcore::detail::bootstrap
