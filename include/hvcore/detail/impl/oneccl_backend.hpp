// Defines what <hvcore/backends/oneccl.hpp> declares.
#pragma once

#include <utility>

#include <hvcore/backends/oneccl.hpp>
#include <hvcore/detail/backends/oneccl/data_plane.hpp>

// NOLINTBEGIN(misc-definitions-in-headers): in separate compilation, one file includes this header.
namespace hvcore {

HVCORE_INLINE oneccl_backend::oneccl_backend() : network_backend(detail::oneccl::kind) {}

HVCORE_INLINE oneccl_backend::oneccl_backend(network_group group)
    : network_backend(detail::oneccl::kind, std::move(group)) {}

}  // namespace hvcore
// NOLINTEND(misc-definitions-in-headers)

#if defined(HVCORE_SEPARATE_COMPILATION)
template class hvcore::detail::transport_for<hvcore::oneccl_backend>;
#endif
