#include "package_backend.hpp"

#include <span>
#include <type_traits>
#include <utility>

namespace hvcore::python {

namespace {

/// Makes a backend of any type for a group, or for the launcher's ranks if `group` is null.
struct backend_maker {
  shm_backend operator()(std::type_identity<shm_backend> /*type*/) const {
    return group != nullptr ? shm_backend({group->rank, group->size, group->job}) : shm_backend();
  }

  mpi_plugin_backend operator()(std::type_identity<mpi_plugin_backend> /*type*/) const {
    if (group != nullptr) {
      detail::raise<usage_error>(
          {"MPI connects only the ranks of its own launcher, and not a group that the program or ",
           "torch.distributed describes; choose another backend, or unset HVCORE_BACKEND"});
    }
    return {};
  }

  template <const network_plugin& Plugin>
  auto operator()(std::type_identity<network_plugin_backend<Plugin>> /*type*/) const {
    using made = network_plugin_backend<Plugin>;
    return group != nullptr ? made(*group) : made();
  }

  template <class Network>
  auto operator()(std::type_identity<hierarchical_backend<shm_backend, Network>> /*type*/) const {
    return hierarchical_backend<shm_backend, Network>((*this)(std::type_identity<Network>()));
  }

  const network_group* group;
};

}  // namespace

package_backend::package_backend(const detail::backend_selection& selection,
                                 const network_group* group, gpu_extension gpu) try
    : host_backend(selection, backend_maker{group}), gpu_(std::move(gpu)) {
} catch (const load_error& problem) {
  detail::raise<usage_error>({selection.choice.reason, ", which calls for the backend ",
                              to_string(selection.choice.kind), ", but ", problem.what(),
                              ". Set HVCORE_BACKEND on all ranks to use another backend."});
}

package_backend::package_backend(host_backend host, gpu_extension gpu)
    : host_backend(std::move(host)), gpu_(std::move(gpu)) {}

package_backend package_backend::split(std::span<const int> members) {
  return {host_backend::split(members), gpu_.successor()};
}

package_backend package_backend::regroup(const watchdog& watch) {
  return {host_backend::regroup(watch), gpu_.successor()};
}

}  // namespace hvcore::python
