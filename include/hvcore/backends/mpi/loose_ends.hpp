#pragma once

#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include <hvcore/backends/mpi/runtime.hpp>

namespace hvcore::detail::mpi {

/// Empty messages that were still under way when their communicator ended, which waits for nobody.
/// They are seen through in MPI_Finalize at the latest, since MPI libraries complain of any left
/// over. There is one list for the process, as there is one MPI.
class loose_ends {
 public:
  /// MPI_Finalize runs its hooks in reverse order, so get this before opening a session.
  static loose_ends& instance() {
    static loose_ends& list = *new loose_ends;  // MPI_Finalize may run after static destructors.
    return list;
  }

  void adopt(MPI_Request request) {
    const std::lock_guard lock(mutex_);
    requests_.push_back(request);
    forget_completed();
  }

 private:
  loose_ends() {
    int keyval = MPI_KEYVAL_INVALID;
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, &on_finalize, &keyval, nullptr),
          "MPI_Comm_create_keyval");
    check(MPI_Comm_set_attr(MPI_COMM_SELF, keyval, this), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&keyval);
  }

  static int on_finalize(MPI_Comm /*self*/, int /*keyval*/, void* attribute, void* /*extra*/) {
    static_cast<loose_ends*>(attribute)->finish();
    return MPI_SUCCESS;
  }

  void forget_completed() {
    for (MPI_Request& request : requests_) {
      int done = 0;
      MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
    std::erase(requests_, MPI_REQUEST_NULL);
  }

  void finish() {
    const std::lock_guard lock(mutex_);
    const auto deadline = clock::now() + parting_grace;
    for (forget_completed(); !requests_.empty() && clock::now() < deadline; forget_completed()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    for (MPI_Request& request : requests_) {
      MPI_Cancel(&request);
      MPI_Request_free(&request);
    }
    requests_.clear();
  }

  std::mutex mutex_;
  std::vector<MPI_Request> requests_;
};

}  // namespace hvcore::detail::mpi
