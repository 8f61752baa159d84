#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/backends/mesh/exchange.hpp>
#include <hvcore/backends/mpi/transfers.hpp>
#include <hvcore/platform/cpu_set.hpp>

namespace hvcore::detail::mpi {

/// A private copy of `comm`, whose errors come back as codes. This is where ranks first meet, so
/// the wait is watched.
[[gnu::cold]] inline comm_handle duplicate(MPI_Comm comm, const watchdog& watch) {
  auto copy = std::make_unique<comm_handle>();
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Comm_idup(comm, copy->out(), &request), "MPI_Comm_idup");
  const auto rest = [](seconds waited) {
    std::this_thread::sleep_for(std::min(waited / 16, seconds(2e-3)));
  };
  try {
    watch.wait_until([&] { return has_completed(request); }, rest,
                     [] { return std::vector<int>(); });
  } catch (...) {
    // The call cannot be cancelled, and may still fill in the handle.
    static_cast<void>(copy.release());  // NOLINT(bugprone-unused-return-value)
    throw;
  }
  check(MPI_Comm_set_errhandler(copy->get(), MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return std::move(*copy);
}

/// Fills in where this rank stands among hosts. Collective.
[[gnu::cold]] inline void survey(const comm_handle& comm, backend_properties& properties) {
  comm_handle host;
  check(MPI_Comm_split_type(comm.get(), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, host.out()),
        "MPI_Comm_split_type");
  comm_handle across;
  check(MPI_Comm_split(comm.get(), host.rank(), 0, across.out()), "MPI_Comm_split");
  properties.place = {comm.rank(), comm.size(),   host.rank(),
                      host.size(), across.rank(), across.size()};
  cpu_set cpus = cpu_set::allowed();
  check(MPI_Allreduce(MPI_IN_PLACE, &cpus, sizeof(cpus), MPI_BYTE, MPI_BOR, host.get()),
        "MPI_Allreduce");
  properties.crowded = cpus.count() < host.size();
}

/// All that a communicator holds of MPI. It ends with the communicator or, if the application
/// finalizes MPI first, at the start of MPI_Finalize.
class session {
 public:
  struct parts {
    parts(comm_handle control_comm, comm_handle data_comm, const backend_context& context,
          std::size_t chunk_size)
        : line(std::move(control_comm)),
          mail(line),
          control(mail),
          data(std::move(data_comm), mail, context.watch, chunk_size),
          patience(context.settings.timeout) {}

    wire line;
    mesh::post<wire> mail;
    mesh::exchange<wire> control;
    transfers data;
    seconds patience;
  };

  template <class... Arguments>
  [[gnu::cold]] static std::shared_ptr<session> open(threading threads, Arguments&&... arguments) {
    auto made = std::make_shared<session>();
    made->threads_ = threads;
    made->parts_.emplace(std::forward<Arguments>(arguments)...);
    // MPI_Finalize first deletes the attributes of MPI_COMM_SELF. This one keeps the session alive.
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, &on_delete, &made->keyval_, nullptr),
          "MPI_Comm_create_keyval");
    check(MPI_Comm_set_attr(MPI_COMM_SELF, made->keyval_, made.get()), "MPI_Comm_set_attr");
    made->self_ = made;
    return made;
  }

  /// Calls `action(parts&)`, unless MPI has been finalized.
  template <class Action>
  decltype(auto) use(Action action) {
    const std::lock_guard lock(mutex_);
    if (!parts_) {
      raise<usage_error>({"MPI was finalized while a communicator was still in use"});
    }
    return action(*parts_);
  }

  /// For any thread. It does nothing while another is in MPI, which will see the notices itself.
  void check_notices() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && parts_ && may_call_here()) {
      parts_->mail.check_notices();
    }
  }

  [[gnu::cold]] void close(const failure* notice) {
    // On a thread that may not call MPI, leave everything to MPI_Finalize.
    if (is_finalized() || !may_call_here()) {
      return;
    }
    if (release(notice)) {
      int keyval = keyval_;
      MPI_Comm_delete_attr(MPI_COMM_SELF, keyval);
      MPI_Comm_free_keyval(&keyval);
    }
  }

 private:
  [[nodiscard]] bool may_call_here() const {
    return threads_ != threading::creator || is_main_thread();
  }

  static int on_delete(MPI_Comm /*self*/, int /*keyval*/, void* attribute, void* /*extra*/) {
    const std::shared_ptr<session> ending = std::move(static_cast<session*>(attribute)->self_);
    ending->release(nullptr);
    return MPI_SUCCESS;
  }

  /// Returns whether there was anything left to release.
  bool release(const failure* notice) {
    const std::lock_guard lock(mutex_);
    if (!parts_) {
      return false;
    }
    try {
      parts_->data.check_all_finished(notice);
      parts_->control.leave(notice, parts_->control.partners());
      parts_->line.close(parts_->patience);
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): MPI is broken; nobody can be told.
    }
    parts_.reset();
    return true;
  }

  std::mutex mutex_;  // Between the communicator's threads and the one in MPI_Finalize.
  std::optional<parts> parts_;
  threading threads_ = threading::background;
  int keyval_ = MPI_KEYVAL_INVALID;
  std::shared_ptr<session> self_;
};

}  // namespace hvcore::detail::mpi
