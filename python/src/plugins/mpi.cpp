// The plugin hvcore._mpi, which holds mpi_backend.

#include <dlfcn.h>

#include <memory>
#include <span>
#include <utility>

#include <hvcore/detail/impl/mpi_backend.hpp>
#include <hvcore/detail/os/library.hpp>

#include "../backend/mpi_plugin_backend.hpp"
#include "plugin.hpp"

namespace hvcore::python {
namespace {

#if defined(OPEN_MPI)
constexpr bool is_for_open_mpi = true;
#else
constexpr bool is_for_open_mpi = false;
#endif

/// Returns whether the loaded library at `path` is Open MPI, or is derived from it.
bool is_open_mpi(const char* path) {
  const std::unique_ptr<void, int (*)(void*)> library(::dlopen(path, RTLD_LAZY | RTLD_NOLOAD),
                                                      &::dlclose);
  return ::dlsym(library.get(), "ompi_mpi_comm_world") != nullptr;
}

/// An MPI that the process has loaded with RTLD_GLOBAL gets this plugin's calls. Open MPI and MPICH
/// have different types of handles, so each would crash on calls that were compiled for the other.
/// Returns the path of such a library, or null. A profiler replaces only the MPI_ functions.
const char* incompatible_mpi() {
  const char* const path = detail::library_of(&PMPI_Initialized);
  return path != nullptr && is_open_mpi(path) != is_for_open_mpi ? path : nullptr;
}

std::unique_ptr<detail::transport> erase(mpi_backend made) {
  return std::make_unique<detail::nested_transport_for<mpi_backend>>(std::move(made));
}

std::unique_ptr<detail::transport> make() {
  return erase(mpi_backend());
}

std::unique_ptr<detail::transport> split(detail::transport& parent, std::span<const int> members) {
  return erase(static_cast<detail::transport_for<mpi_backend>&>(parent).wrapped().split(members));
}

constexpr mpi_table table{&make, &split};

}  // namespace
}  // namespace hvcore::python

PyMODINIT_FUNC PyInit__mpi() {  // NOLINT(*-reserved-identifier, *-identifier-naming)
  if (const char* const other = hvcore::python::incompatible_mpi()) {
    return PyErr_Format(PyExc_ImportError,
                        "this process has loaded %s, but hvcore was built for another MPI", other);
  }
  return hvcore::python::make_plugin("hvcore._mpi", hvcore::python::table);
}
