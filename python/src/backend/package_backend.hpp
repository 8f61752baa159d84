// The backend of every communicator in Python.
#pragma once

#include <memory>
#include <span>

#include "gpu_extension.hpp"
#include "host_backend.hpp"

namespace hvcore::python {

/// A host backend with an optional GPU. Both are chosen at run time, so that the bindings are
/// compiled only once, and not by nvcc.
class package_backend : public host_backend {
 public:
  /// Uses `group`, or the launcher's variables if that is null. Throws usage_error if the library
  /// of the selected backend cannot be loaded.
  package_backend(const detail::backend_selection& selection, const network_group* group,
                  gpu_extension gpu);

  std::unique_ptr<detail::device> connect_device(const detail::device_context& context) {
    return gpu_.connect(*this, context);
  }

  package_backend split(std::span<const int> members);
  package_backend regroup(const watchdog& watch);

  [[nodiscard]] const gpu_extension& gpu() const { return gpu_; }

 private:
  package_backend(host_backend host, gpu_extension gpu);

  gpu_extension gpu_;
};

}  // namespace hvcore::python

template <>
inline constexpr bool hvcore::detail::only_forwards<hvcore::python::package_backend> = true;
