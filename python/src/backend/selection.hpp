// Chooses among the backends whose plugins were built. The choice never depends on whether a plugin
// can be loaded, because that may differ from host to host, and all ranks must choose alike.
#pragma once

#include <optional>
#include <vector>

#include <hvcore/detail/backends/any/one_of.hpp>

namespace hvcore::python {

std::vector<backend_kind> built_backends();

/// Selects `wanted`, or else what the environment calls for. Throws usage_error if that backend was
/// not built.
detail::backend_selection select_backend(std::optional<backend_kind> wanted);

/// Does the same for a group that the program describes, in place of a launcher.
detail::backend_selection select_backend_for_group(std::optional<backend_kind> wanted,
                                                   bool is_one_host);

}  // namespace hvcore::python
