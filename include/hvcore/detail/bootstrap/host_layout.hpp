// Records which ranks share a host. host_discovery.hpp finds that out.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <span>
#include <vector>

#include <hvcore/backend.hpp>

namespace hvcore::detail {

/// The hosts of all ranks, as seen from one rank. The lowest rank of a host is its leader, and
/// hosts are numbered in the order of their leaders. Hosts may have different numbers of ranks.
class host_layout {
 public:
  /// `labels` has an entry for each rank. Ranks with equal labels share a host.
  host_layout(int rank, std::span<const int> labels) : rank_(rank) {
    std::map<int, std::size_t> numbers;
    for (const int label : labels) {
      const std::size_t host = numbers.try_emplace(label, numbers.size()).first->second;
      hosts_.resize(numbers.size());
      locations_.push_back({host, hosts_[host].size()});
      hosts_[host].push_back(static_cast<int>(locations_.size()) - 1);
    }
  }

  /// Returns a layout that takes every rank for a host, which turns the intra-host level off.
  static host_layout one_rank_per_host(const topology& place) {
    std::vector<int> labels(static_cast<std::size_t>(place.size));
    std::iota(labels.begin(), labels.end(), 0);
    return {place.rank, labels};
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] std::size_t size() const { return locations_.size(); }
  [[nodiscard]] std::size_t host_count() const { return hosts_.size(); }
  [[nodiscard]] std::size_t host_of(int rank) const { return location_of(rank).host; }
  [[nodiscard]] std::size_t local_rank_of(int rank) const { return location_of(rank).local_rank; }
  [[nodiscard]] std::size_t host() const { return host_of(rank_); }
  [[nodiscard]] std::size_t local_rank() const { return local_rank_of(rank_); }

  [[nodiscard]] std::span<const int> ranks_on(std::size_t host) const { return hosts_[host]; }

  /// Returns the ranks of this host in order, including this one.
  [[nodiscard]] std::span<const int> neighbours() const { return hosts_[host()]; }

  /// A rail consists of the ranks with the same local rank, one on every host. So there are as many
  /// rails as the smallest host has ranks.
  [[nodiscard]] std::size_t rail_count() const {
    return std::ranges::min_element(hosts_, {}, &std::vector<int>::size)->size();
  }

  /// Returns the ranks of a rail in the order of their hosts, or none if there is no such rail.
  [[nodiscard]] std::vector<int> rail(std::size_t local_rank) const {
    std::vector<int> ranks;
    if (local_rank < rail_count()) {
      for (const std::vector<int>& each : hosts_) {
        ranks.push_back(each[local_rank]);
      }
    }
    return ranks;
  }

  [[nodiscard]] std::size_t most_on_a_host() const {
    return std::ranges::max_element(hosts_, {}, &std::vector<int>::size)->size();
  }

  /// Returns whether `one` is the rank of its host that communicates directly with `other`, on
  /// behalf of all ranks of that host.
  [[nodiscard]] bool is_proxy_for(std::size_t one, std::size_t other) const {
    const location& where = locations_[one];
    return locations_[other].local_rank % hosts_[where.host].size() == where.local_rank;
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
  struct location {
    std::size_t host;
    std::size_t local_rank;
  };

  [[nodiscard]] const location& location_of(int rank) const {
    return locations_[static_cast<std::size_t>(rank)];
  }

  int rank_;
  std::vector<std::vector<int>> hosts_;  // The ranks of each host.
  std::vector<location> locations_;      // Indexed by rank.
};

}  // namespace hvcore::detail
