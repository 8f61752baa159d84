// Defines what <hvcore/backends/ucx.hpp> declares.
#pragma once

#include <utility>

#include <hvcore/backends/ucx.hpp>
#include <hvcore/detail/backends/ucx/data_plane.hpp>

// NOLINTBEGIN(misc-definitions-in-headers): in separate compilation, one file includes this header.
namespace hvcore {

HVCORE_INLINE ucx_backend::ucx_backend() : network_backend(detail::ucx::kind) {}

HVCORE_INLINE ucx_backend::ucx_backend(network_group group)
    : network_backend(detail::ucx::kind, std::move(group)) {}

}  // namespace hvcore
// NOLINTEND(misc-definitions-in-headers)

#if defined(HVCORE_SEPARATE_COMPILATION)
template class hvcore::detail::transport_for<hvcore::ucx_backend>;
#endif
