// Imports the plugins of ../plugins/.
#pragma once

#include <hvcore/error.hpp>

namespace hvcore::python {

/// A plugin cannot be imported, usually because its library is missing.
class load_error : public usage_error {
 public:
  using usage_error::usage_error;
};

/// Imports the module `name`, and returns the address of its table. Throws load_error.
const void* import_table(const char* name, const char* library);

/// Names a plugin whose table is a `Table`.
template <class Table>
struct plugin {
  const char* name;
  const char* library;  ///< What the plugin needs, for messages.

  /// Returns the table, which lasts as long as the process. The caller need not hold the GIL.
  [[nodiscard]] const Table& load() const {
    return *static_cast<const Table*>(import_table(name, library));
  }
};

}  // namespace hvcore::python
