// The plugin hvcore._gloo, whose table describes Gloo's data plane.

#include <hvcore/detail/backends/gloo/data_plane.hpp>

#include "plugin.hpp"

PyMODINIT_FUNC PyInit__gloo() {  // NOLINT(*-reserved-identifier, *-identifier-naming)
  return hvcore::python::make_plugin("hvcore._gloo", hvcore::detail::gloo::kind);
}
