// The compiled part of hvcore, for a program that defines HVCORE_SEPARATE_COMPILATION in all its
// files. Include this header in exactly one of them. The CMake target hvcore::compiled does that
// for you.
//
// It compiles each backend whose macro is defined: HVCORE_WITH_MPI, HVCORE_WITH_GLOO,
// HVCORE_WITH_UCX or HVCORE_WITH_ONECCL.
#pragma once

#if !defined(HVCORE_SEPARATE_COMPILATION)
#error "hvcore: <hvcore/implementation.hpp> needs HVCORE_SEPARATE_COMPILATION defined in every file"
#endif

#include <hvcore/detail/impl/core.hpp>
#include <hvcore/detail/impl/kernels.hpp>

#if defined(HVCORE_WITH_MPI)
#include <hvcore/detail/impl/mpi_backend.hpp>
#endif
#if defined(HVCORE_WITH_GLOO)
#include <hvcore/detail/impl/gloo_backend.hpp>
#endif
#if defined(HVCORE_WITH_UCX)
#include <hvcore/detail/impl/ucx_backend.hpp>
#endif
#if defined(HVCORE_WITH_ONECCL)
#include <hvcore/detail/impl/oneccl_backend.hpp>
#endif
#if defined(HVCORE_WITH_GLOO) || defined(HVCORE_WITH_UCX) || defined(HVCORE_WITH_ONECCL)
#include <hvcore/detail/impl/network_backend.hpp>
#endif
