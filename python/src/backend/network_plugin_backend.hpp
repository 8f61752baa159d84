// Stands for gloo_backend and ucx_backend in hvcore._core, which links neither library.
#pragma once

#include <span>
#include <utility>

#include <hvcore/detail/backends/network/network_backend.hpp>

#include "plugin_loader.hpp"

namespace hvcore::python {

using network_plugin = plugin<detail::network::data_plane_kind>;

inline constexpr network_plugin gloo_plugin{"hvcore._gloo", "Gloo"};
inline constexpr network_plugin ucx_plugin{"hvcore._ucx", "UCX"};

/// A network backend that takes its data plane from `Plugin`. The constructors throw load_error.
template <const network_plugin& Plugin>
class network_plugin_backend : public detail::network_backend {
 public:
  network_plugin_backend() : network_backend(Plugin.load()) {}

  explicit network_plugin_backend(network_group group)
      : network_backend(Plugin.load(), std::move(group)) {}

  using network_backend::agree;

  network_plugin_backend split(std::span<const int> members) {
    return network_plugin_backend(network_backend::split(members));
  }

  network_plugin_backend regroup(const watchdog& watch) {
    return network_plugin_backend(network_backend::regroup(watch));
  }

 private:
  explicit network_plugin_backend(network_backend&& formed) : network_backend(std::move(formed)) {}
};

}  // namespace hvcore::python
