// Releases Python's global interpreter lock (GIL) for a scope.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace hvcore::python {

/// Does what nanobind's gil_scoped_release does, but is safe on a daemon thread. Before version
/// 3.14, Python ends a thread that asks for the GIL during finalization by unwinding its stack. In
/// a destructor that would abort the process, so this class makes the thread sleep for ever
/// instead.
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
