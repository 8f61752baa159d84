// Binds the membership, through which ranks come to a running job and leave it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>

#include <functional>
#include <string>
#include <utility>

#include <hvcore/training/membership.hpp>

#include "byte_arrays.hpp"
#include "communicator.hpp"
#include "released_gil.hpp"

namespace hvcore::python {

/// Runs Python's signal handlers during a long wait, and throws what they raise.
inline void handle_signals() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) {
    throw nb::python_error();
  }
}

inline nb::object enter(membership& members, native_communicator& comm) {
  std::string state;
  {
    const released_gil unlocked;
    state = members.enter(comm, handle_signals);
  }
  const shared_bytes received(std::move(state));
  return received.array_of(received.text());
}

inline void resize(membership& members, native_communicator& comm,
                   const std::function<byte_array()>& state) {
  byte_array kept;
  const released_gil unlocked;
  members.resize(comm, [&] {
    kept = state();
    return text_of(kept);
  });
}

inline void bind_membership(nb::module_& module) {
  using namespace nb::literals;
  const nb::call_guard<released_gil> unlocked;
  const auto settle = [](membership& members, native_communicator& comm) {
    return members.settle(comm, handle_signals);
  };
  const auto check = [](membership& members, native_communicator& comm) {
    return members.check(comm);
  };
  nb::class_<membership>(module, "Membership")
      .def(nb::init<std::string, int, std::function<bool()>>(), "model"_a, "min_size"_a,
           "should_leave"_a.none())
      .def("can_resize", &membership::can_resize)
      .def("min_size", &membership::min_size)
      .def("max_resets", &membership::max_resets)
      .def("enter", enter)
      .def("settle", settle, unlocked)
      .def("check", check, unlocked)
      .def("resize", resize)
      .def("finish", &membership::finish, unlocked);
}

}  // namespace hvcore::python
