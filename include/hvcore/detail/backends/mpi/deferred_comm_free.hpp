// Frees a control communicator only when no message is on its way to it any more.
//
// Ranks leave a communicator without waiting for each other, so messages may still be in flight.
// Freeing it then would be wrong: MPICH reuses its context for the next communicator, which may be
// the application's, and delivers the messages there. So the communicator is kept until the ranks
// have compared their message counts, and this rank has received all that were sent to it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <list>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/mpi/owned_message.hpp>
#include <hvcore/detail/backends/mpi/runtime.hpp>

namespace hvcore::detail::mpi {

/// Counts a rank's point-to-point messages on one communicator.
struct message_counts {
  std::vector<std::uint64_t> sent{};  ///< Indexed by the receiving rank.
  std::uint64_t received = 0;
  std::vector<owned_message> unfinished{};  ///< The messages that may still be in flight.
};

/// Holds the communicators that cannot be freed yet. Like MPI itself, it exists once in a process.
class deferred_comm_free {
 public:
  /// Call this before a session registers its hook for MPI_Finalize. The hooks run in reverse
  /// order, and this object's must run after the sessions have handed over their communicators.
  static deferred_comm_free& instance() {
    // The object is never destroyed, because MPI_Finalize may run after static destructors.
    static deferred_comm_free& object = *new deferred_comm_free;
    return object;
  }

  /// Takes over `comm` without blocking. Every rank of `comm` must call this, each in its own
  /// time. MPI_Finalize waits at most `timeout` for the others to do so.
  void adopt(comm_handle comm, message_counts counts, seconds timeout) {
    const std::lock_guard lock(mutex_);
    pending_comm& added =
        pending_.emplace_back(pending_comm{std::move(comm), std::move(counts), timeout});
    check(MPI_Ireduce_scatter_block(added.counts.sent.data(), &added.expected, 1, MPI_UINT64_T,
                                    MPI_SUM, added.comm.get(), &added.count_request),
          "MPI_Ireduce_scatter_block");
    pending_.remove_if(drain);
  }

 private:
  struct pending_comm {
    comm_handle comm;
    message_counts counts;
    seconds timeout;
    std::uint64_t expected = 0;  // How many messages all ranks together have sent to this one.
    MPI_Request count_request = MPI_REQUEST_NULL;
  };

  deferred_comm_free() {
    int keyval = MPI_KEYVAL_INVALID;
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, &on_finalize, &keyval, nullptr),
          "MPI_Comm_create_keyval");
    check(MPI_Comm_set_attr(MPI_COMM_SELF, keyval, this), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&keyval);
  }

  /// Receives and discards what has arrived, and returns whether the communicator can be freed.
  static bool drain(pending_comm& each) {
    while (auto next = try_match(each.comm.get(), MPI_ANY_SOURCE, MPI_ANY_TAG)) {
      each.counts.unfinished.emplace_back().receive(*next);
      ++each.counts.received;
    }
    std::erase_if(each.counts.unfinished, [](owned_message& message) { return message.is_done(); });
    return has_completed(each.count_request) && each.counts.received == each.expected &&
           each.counts.unfinished.empty();
  }

  static int on_finalize(MPI_Comm /*self*/, int /*keyval*/, void* attribute, void* /*extra*/) {
    try {
      static_cast<deferred_comm_free*>(attribute)->drain_all();
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): MPI is ending anyway.
    }
    return MPI_SUCCESS;
  }

  /// Blocking here costs nothing, since MPI_Finalize would wait for the other ranks anyway.
  void drain_all() {
    const std::lock_guard lock(mutex_);
    const clock::time_point start = clock::now();
    const auto is_worth_waiting_for = [&](const pending_comm& each) {
      return !exceeds(clock::now() - start, each.timeout);
    };
    while (std::any_of(pending_.begin(), pending_.end(), is_worth_waiting_for)) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      pending_.remove_if(drain);
    }
  }

  std::mutex mutex_;
  std::list<pending_comm> pending_;  // A list, because MPI holds pointers into the elements.
};

}  // namespace hvcore::detail::mpi
