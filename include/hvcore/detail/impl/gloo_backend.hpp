// Defines what <hvcore/backends/gloo.hpp> declares.
#pragma once

#include <utility>

#include <hvcore/backends/gloo.hpp>
#include <hvcore/detail/backends/gloo/data_plane.hpp>

// NOLINTBEGIN(misc-definitions-in-headers): in separate compilation, one file includes this header.
namespace hvcore {

HVCORE_INLINE gloo_backend::gloo_backend() : network_backend(detail::gloo::kind) {}

HVCORE_INLINE gloo_backend::gloo_backend(network_group group)
    : network_backend(detail::gloo::kind, std::move(group)) {}

}  // namespace hvcore
// NOLINTEND(misc-definitions-in-headers)

#if defined(HVCORE_SEPARATE_COMPILATION)
template class hvcore::detail::transport_for<hvcore::gloo_backend>;
#endif
