// The backend that is chosen at run time, so that one program runs on a laptop and on a cluster.
#pragma once

#include <hvcore/backends/hierarchical.hpp>
#include <hvcore/backends/shm.hpp>
#include <hvcore/detail/backends/any/one_of.hpp>

#if defined(HVCORE_WITH_MPI)
#include <hvcore/backends/mpi.hpp>
#endif
#if defined(HVCORE_WITH_GLOO)
#include <hvcore/backends/gloo.hpp>
#endif
#if defined(HVCORE_WITH_UCX)
#include <hvcore/backends/ucx.hpp>
#endif
#if defined(HVCORE_WITH_ONECCL)
#include <hvcore/backends/oneccl.hpp>
#endif

#if defined(HVCORE_WITH_MPI) && defined(MPICH_VERSION)
template <>
inline constexpr bool hvcore::detail::speaks_pmi<hvcore::mpi_backend> = true;
#endif

namespace hvcore {

/// Chooses at run time among the backends that the program was built with. Shared memory is always
/// one of them. HVCORE_WITH_MPI, HVCORE_WITH_GLOO, HVCORE_WITH_UCX and HVCORE_WITH_ONECCL add the
/// others, and the CMake target of each component defines its macro. docs/hosts.md has the rules of
/// the choice.
///
/// Files that differ in those macros get different types. They can be linked into one program,
/// but cannot pass an any_backend, or a communicator over one, to each other.
using any_backend = detail::one_of<
#if defined(HVCORE_WITH_MPI)
    detail::candidate<backend_kind::mpi, mpi_backend>,
    detail::candidate<backend_kind::shm_and_mpi, hierarchical_backend<shm_backend, mpi_backend>>,
#endif
#if defined(HVCORE_WITH_GLOO)
    detail::candidate<backend_kind::gloo, gloo_backend>,
    detail::candidate<backend_kind::shm_and_gloo, hierarchical_backend<shm_backend, gloo_backend>>,
#endif
#if defined(HVCORE_WITH_UCX)
    detail::candidate<backend_kind::ucx, ucx_backend>,
    detail::candidate<backend_kind::shm_and_ucx, hierarchical_backend<shm_backend, ucx_backend>>,
#endif
#if defined(HVCORE_WITH_ONECCL)
    detail::candidate<backend_kind::oneccl, oneccl_backend>,
#endif
    detail::candidate<backend_kind::shm, shm_backend>>;

}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/any_backend.hpp>
#endif
