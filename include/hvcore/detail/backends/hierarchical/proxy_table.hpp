// Records which ranks of a host send and receive between hosts on behalf of which others.
#pragma once

#include <cstddef>
#include <vector>

#include <hvcore/detail/bootstrap/host_layout.hpp>

namespace hvcore::detail::hierarchical {

/// On each host, every rank of the group has one proxy rank, which sends or receives that rank's
/// data for the whole host. The proxies deal with the other ranks of their host in steps, for one
/// proxied rank each.
class proxy_table {
 public:
  /// The first `proxies` local ranks of this host share the work.
  proxy_table(const host_layout& hosts, std::size_t proxies)
      : nobody_(hosts.size()), proxied_(hosts.neighbours().size()) {
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      proxied_[hosts.local_rank_of(static_cast<int>(rank)) % proxies].push_back(rank);
    }
  }

  /// Returns the number of ranks that the local rank `proxy` acts for.
  [[nodiscard]] std::size_t count_of(std::size_t proxy) const { return proxied_[proxy].size(); }

  /// Local rank 0 acts for the most ranks.
  [[nodiscard]] std::size_t steps() const { return count_of(0); }

  /// Returns the rank that the local rank `proxy` acts for in a step. If there is none, it returns
  /// the size of the group.
  [[nodiscard]] std::size_t rank_for(std::size_t proxy, std::size_t step) const {
    return step < count_of(proxy) ? proxied_[proxy][step] : nobody_;
  }

 private:
  std::size_t nobody_;
  std::vector<std::vector<std::size_t>> proxied_;  // For each local rank, its proxied ranks.
};

}  // namespace hvcore::detail::hierarchical
