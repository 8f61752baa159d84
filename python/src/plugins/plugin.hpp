// A plugin is an extension module that holds the code for one library, such as MPI. hvcore._core
// imports it at its first use, and so needs no such library itself.
#pragma once

#include <Python.h>

namespace hvcore::python {

/// The attribute of a plugin that holds its table of functions, as a capsule.
inline constexpr const char* table_attribute = "table";

/// Returns the module of the plugin `name`, or null if a Python exception has been set.
template <class Table>
PyObject* make_plugin(const char* name, const Table& table) {
  static PyModuleDef definition{.m_base = PyModuleDef_HEAD_INIT, .m_name = name, .m_size = -1};
  PyObject* plugin = PyModule_Create(&definition);
  if (plugin == nullptr) {
    return nullptr;
  }
  // NOLINTNEXTLINE(*-const-cast): a capsule takes a mutable pointer, but nothing writes through it.
  PyObject* const capsule = PyCapsule_New(const_cast<Table*>(&table), nullptr, nullptr);
  if (PyModule_AddObjectRef(plugin, table_attribute, capsule) != 0) {
    Py_CLEAR(plugin);
  }
  Py_XDECREF(capsule);
  return plugin;
}

}  // namespace hvcore::python
