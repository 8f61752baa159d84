// Which ranks share a host.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/platform/local_socket.hpp>

namespace hvcore::detail {

/// Hosts are numbered in the order of their lowest ranks, which are their leaders.
class host_layout {
 public:
  /// Ranks with equal `labels` share a host.
  host_layout(int rank, std::span<const int> labels) : rank_(rank) {
    std::map<int, std::size_t> numbers;
    for (const int label : labels) {
      const std::size_t host = numbers.try_emplace(label, numbers.size()).first->second;
      hosts_.resize(numbers.size());
      seats_.push_back({host, hosts_[host].size()});
      hosts_[host].push_back(static_cast<int>(seats_.size()) - 1);
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] std::size_t size() const { return seats_.size(); }
  [[nodiscard]] std::size_t host_count() const { return hosts_.size(); }
  [[nodiscard]] std::size_t host_of(int rank) const { return seat_of(rank).host; }
  [[nodiscard]] std::size_t local_rank_of(int rank) const { return seat_of(rank).local_rank; }
  [[nodiscard]] std::size_t host() const { return host_of(rank_); }
  [[nodiscard]] std::size_t local_rank() const { return local_rank_of(rank_); }
  [[nodiscard]] std::span<const int> neighbours() const { return hosts_[host()]; }

  /// A lane is the ranks of one local rank, one on every host.
  [[nodiscard]] std::size_t lane_count() const {
    return std::ranges::min_element(hosts_, {}, &std::vector<int>::size)->size();
  }

  /// By host. Empty past the last.
  [[nodiscard]] std::vector<int> lane(std::size_t local_rank) const {
    std::vector<int> ranks;
    if (local_rank < lane_count()) {
      for (const std::vector<int>& each : hosts_) {
        ranks.push_back(each[local_rank]);
      }
    }
    return ranks;
  }

  /// The rank that deals with `rank` for all on `host`.
  [[nodiscard]] int agent_on(std::size_t host, int rank) const {
    return hosts_[host][local_rank_of(rank) % hosts_[host].size()];
  }

  [[nodiscard]] topology place() const {
    topology found{rank_,
                   static_cast<int>(size()),
                   static_cast<int>(local_rank()),
                   static_cast<int>(neighbours().size()),
                   0,
                   0};
    for (const std::vector<int>& each : hosts_) {
      if (local_rank() < each.size()) {
        found.cross_rank += each[local_rank()] < rank_ ? 1 : 0;
        ++found.cross_size;
      }
    }
    return found;
  }

 private:
  struct seat {
    std::size_t host;
    std::size_t local_rank;
  };

  [[nodiscard]] const seat& seat_of(int rank) const {
    return seats_[static_cast<std::size_t>(rank)];
  }

  int rank_;
  std::vector<std::vector<int>> hosts_;
  std::vector<seat> seats_;  // By rank.
};

/// Finds who can share memory, by trying the kind of socket that it is passed over: host names say
/// nothing of containers. `token` is the group's own; `gather(int)` returns every rank's value.
template <class Gather>
host_layout find_hosts(int rank, std::uint64_t token, Gather gather) {
  const auto name_of = [&](int anchor) {
    return concat({"hvcore/", ::geteuid(), "/host/", token, "/", anchor});
  };
  // One rank of each host wins the common name, and can then be found under its own.
  const local_socket common = local_socket::listen(name_of(-1));
  const local_socket own = common ? local_socket::listen(name_of(rank)) : local_socket();
  int anchor = rank;
  for (const int candidate : gather(own ? rank : -1)) {
    if (!own && anchor == rank && candidate >= 0) {
      const local_socket probe = local_socket::connect(name_of(candidate));
      anchor = probe && probe.is_same_user() ? candidate : rank;
    }
  }
  return {rank, gather(anchor)};
}

}  // namespace hvcore::detail
