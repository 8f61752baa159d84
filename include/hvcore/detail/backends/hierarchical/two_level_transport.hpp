// The interface between the template hierarchical_backend and its core, which is compiled once for
// all pairs of backends.
#pragma once

#include <memory>
#include <optional>

#include <hvcore/detail/backends/hierarchical/device_levels.hpp>
#include <hvcore/detail/bootstrap/shm_group.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/transport/transport.hpp>

namespace hvcore::detail::hierarchical {

/// A transport that is made of two others: a local one that connects the ranks of this host, and a
/// cross one that connects all ranks and is used between hosts. The accessors let the template make
/// the few calls that need the type of a backend. All but cross() need connect() first.
class two_level_transport : public transport {
 public:
  [[nodiscard]] virtual transport& local() = 0;
  [[nodiscard]] virtual transport& cross() = 0;
  [[nodiscard]] virtual bool is_one_host() const = 0;
  [[nodiscard]] virtual device_levels levels_for(const device_context& world) = 0;
};

/// Describes the intra-host level, which can be made only when the hosts are known.
struct local_recipe {
  /// Runs the rendezvous of `group`, which is the ranks of this host, and returns their `Local`
  /// backend. `check_peers` throws if a rank of any host is lost meanwhile.
  std::unique_ptr<transport> (*make)(shm_group group, std::optional<int> device,
                                     const watchdog& watch, function_ref<void()> check_peers);

  // These are the fields of hierarchy_options.
  int domain;
  std::optional<int> device;
};

}  // namespace hvcore::detail::hierarchical
