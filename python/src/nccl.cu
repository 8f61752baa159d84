// hvcore._nccl: communicators that also take CUDA tensors. Import hvcore._core first.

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
