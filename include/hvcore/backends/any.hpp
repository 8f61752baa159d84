// One program for a laptop and a cluster. The CMake targets hvcore::mpi and hvcore::gloo define
// HVCORE_WITH_MPI and HVCORE_WITH_GLOO. Files that differ in those get different types.
#pragma once

#include <hvcore/backends/any/one_of.hpp>
#include <hvcore/backends/hierarchical.hpp>
#include <hvcore/backends/shm.hpp>

#if defined(HVCORE_WITH_MPI)
#include <hvcore/backends/mpi.hpp>
#endif
#if defined(HVCORE_WITH_GLOO)
#include <hvcore/backends/gloo.hpp>
#endif

namespace hvcore {

/// Chosen at run time from the backends that the program was built with.
using any_backend = detail::one_of<
#if defined(HVCORE_WITH_MPI)
    detail::candidate<backend_kind::mpi, mpi_backend>,
    detail::candidate<backend_kind::shm_and_mpi, hierarchical_backend<shm_backend, mpi_backend>>,
#endif
#if defined(HVCORE_WITH_GLOO)
    detail::candidate<backend_kind::gloo, gloo_backend>,
    detail::candidate<backend_kind::shm_and_gloo, hierarchical_backend<shm_backend, gloo_backend>>,
#endif
    detail::candidate<backend_kind::shm, shm_backend>>;

}  // namespace hvcore
