// Ranks leave a communicator without waiting for each other, so messages may still be on their way
// to it. Freeing it then would be wrong: MPICH gives its context to the next communicator, perhaps
// the application's, and delivers them there. So it lingers until the ranks have compared counts.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <list>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/backends/mpi/parcel.hpp>
#include <hvcore/backends/mpi/runtime.hpp>

namespace hvcore::detail::mpi {

/// A rank's point-to-point traffic on one communicator.
struct ledger {
  std::vector<std::uint64_t> sent{};  ///< By rank.
  std::uint64_t received = 0;
  std::vector<parcel> parcels{};  ///< All that may be unfinished.
};

/// The communicators that linger. There is one list for the process, as there is one MPI.
class loose_ends {
 public:
  /// MPI_Finalize runs its hooks in reverse order, so get this before opening a session.
  static loose_ends& instance() {
    static loose_ends& list = *new loose_ends;  // MPI_Finalize may run after static destructors.
    return list;
  }

  /// Every rank of `comm` does this, each in its own time.
  void adopt(comm_handle comm, ledger books, seconds patience) {
    const std::lock_guard lock(mutex_);
    lingering& added = list_.emplace_back(lingering{std::move(comm), std::move(books), patience});
    check(MPI_Ireduce_scatter_block(added.books.sent.data(), &added.due, 1, MPI_UINT64_T, MPI_SUM,
                                    added.comm.get(), &added.counting),
          "MPI_Ireduce_scatter_block");
    list_.remove_if(is_settled);
  }

 private:
  struct lingering {
    comm_handle comm;
    ledger books;
    seconds patience;
    std::uint64_t due = 0;
    MPI_Request counting = MPI_REQUEST_NULL;
  };

  loose_ends() {
    int keyval = MPI_KEYVAL_INVALID;
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, &on_finalize, &keyval, nullptr),
          "MPI_Comm_create_keyval");
    check(MPI_Comm_set_attr(MPI_COMM_SELF, keyval, this), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&keyval);
  }

  static bool is_settled(lingering& each) {
    while (auto next = try_probe(each.comm.get(), MPI_ANY_SOURCE, MPI_ANY_TAG)) {
      each.books.parcels.emplace_back().receive(*next);
      ++each.books.received;
    }
    std::erase_if(each.books.parcels, [](parcel& message) { return message.is_done(); });
    return has_completed(each.counting) && each.books.received == each.due &&
           each.books.parcels.empty();
  }

  static int on_finalize(MPI_Comm /*self*/, int /*keyval*/, void* attribute, void* /*extra*/) {
    try {
      static_cast<loose_ends*>(attribute)->settle_all();
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): nothing reads the leftovers now.
    }
    return MPI_SUCCESS;
  }

  /// MPI_Finalize would wait for the other ranks anyway.
  void settle_all() {
    const std::lock_guard lock(mutex_);
    const clock::time_point start = clock::now();
    const auto is_worth_waiting_for = [&](const lingering& each) {
      return !exceeds(clock::now() - start, each.patience);
    };
    while (std::any_of(list_.begin(), list_.end(), is_worth_waiting_for)) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      list_.remove_if(is_settled);
    }
  }

  std::mutex mutex_;
  std::list<lingering> list_;  // MPI holds pointers into the elements.
};

}  // namespace hvcore::detail::mpi
