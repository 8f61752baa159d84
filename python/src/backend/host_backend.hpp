// The package's counterpart of any_backend.
#pragma once

#include <hvcore/backends/hierarchical.hpp>
#include <hvcore/backends/shm.hpp>
#include <hvcore/detail/backends/any/one_of.hpp>

#include "mpi_plugin_backend.hpp"
#include "network_plugin_backend.hpp"

namespace hvcore::python {

template <backend_kind Kind, class Network>
using hierarchy = detail::candidate<Kind, hierarchical_backend<shm_backend, Network>>;

/// This type is the same whichever plugins were built, so its member `built` lists them all.
/// selection.hpp knows which can be chosen.
using host_backend =
    detail::one_of<detail::candidate<backend_kind::shm, shm_backend>,
                   detail::candidate<backend_kind::mpi, mpi_plugin_backend>,
                   detail::candidate<backend_kind::gloo, network_plugin_backend<gloo_plugin>>,
                   detail::candidate<backend_kind::ucx, network_plugin_backend<ucx_plugin>>,
                   hierarchy<backend_kind::shm_and_mpi, mpi_plugin_backend>,
                   hierarchy<backend_kind::shm_and_gloo, network_plugin_backend<gloo_plugin>>,
                   hierarchy<backend_kind::shm_and_ucx, network_plugin_backend<ucx_plugin>>>;

}  // namespace hvcore::python
