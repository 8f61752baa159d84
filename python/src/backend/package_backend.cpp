#include "package_backend.hpp"

#include <span>
#include <utility>

namespace hvcore::python {

package_backend::package_backend(const detail::backend_selection& selection, gpu_extension gpu) try
    : host_backend(selection), gpu_(std::move(gpu)) {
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
