// The extension module hvcore._nccl, whose communicators also take CUDA tensors. It uses the types
// that hvcore._core binds, so that module must be imported first.

#include <optional>
#include <utility>

#include <hvcore/backends/nccl.hpp>

#include "communicator.hpp"

NB_MODULE(_nccl, module) {
  using backend = hvcore::nccl_backend<hvcore::any_backend>;
  const auto make_backend = [](hvcore::any_backend control, std::optional<int> device) {
    return backend(std::move(control), device);
  };
  hvcore::python::bind_communicator<backend>(module, make_backend);
  module.attr("nccl_version") = NCCL_VERSION_CODE;
}
