// The plugin hvcore._nccl, which holds all that needs CUDA or NCCL. Its attribute nccl_version is
// the version of the NCCL that is loaded.

#include <memory>
#include <optional>

#include <hvcore/detail/backends/cuda/cuda_device.hpp>
#include <hvcore/detail/backends/nccl/automatic_ops.hpp>

#include "../backend/gpu_extension.hpp"
#include "plugin.hpp"

namespace hvcore::python {
namespace {

namespace cuda = detail::cuda;

std::unique_ptr<detail::device> make_device(host_backend& host,
                                            const detail::device_context& context,
                                            std::optional<int> ordinal) {
  return std::make_unique<cuda::cuda_device>(
      context, [&host] { host.check_peers(); }, ordinal,
      [&host](const cuda::ops_context& on) { return cuda::automatic_ops::connect(host, on); });
}

void attach(detail::device& gpu, int ordinal) {
  static_cast<cuda::cuda_device&>(gpu).attach(ordinal);
}

std::optional<int> choice(const detail::device& gpu) {
  return static_cast<const cuda::cuda_device&>(gpu).choice();
}

constexpr gpu_table table{&make_device, &attach, &choice};

}  // namespace
}  // namespace hvcore::python

PyMODINIT_FUNC PyInit__nccl() {
  PyObject* plugin = hvcore::python::make_plugin("hvcore._nccl", hvcore::python::table);
  const int version = hvcore::detail::cuda::loaded_nccl_version();
  if (plugin != nullptr && PyModule_AddIntConstant(plugin, "nccl_version", version) != 0) {
    Py_CLEAR(plugin);
  }
  return plugin;
}
