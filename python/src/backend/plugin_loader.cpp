#include "plugin_loader.hpp"

#include <nanobind/nanobind.h>

#include "../plugins/plugin.hpp"

namespace hvcore::python {

const void* import_table(const char* name, const char* library) {
  namespace nb = nanobind;
  const nb::gil_scoped_acquire locked;
  try {
    return nb::cast<nb::capsule>(nb::module_::import_(name).attr(table_attribute)).data();
  } catch (const nb::python_error& problem) {
    if (!problem.matches(PyExc_ImportError)) {
      throw;
    }
    detail::raise<load_error>({library, " cannot be loaded: ", nb::str(problem.value()).c_str()});
  }
}

}  // namespace hvcore::python
