#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace hvcore::python {

/// As nanobind's gil_scoped_release, but safe on a daemon thread. Before 3.14, Python ends a thread
/// that wants the GIL during finalization, and that unwinding would abort the process.
class released_gil {
 public:
  released_gil() = default;
  released_gil(const released_gil&) = delete;
  released_gil& operator=(const released_gil&) = delete;

  ~released_gil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) {
        ::pause();
      }
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace hvcore::python
