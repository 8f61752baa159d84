// What the ranks of one call to spawn() have in common, and how one of them runs, whether it is a
// process or a thread.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/detail/backends/shm/region.hpp>
#include <hvcore/detail/bootstrap/launcher_environment.hpp>
#include <hvcore/detail/bootstrap/shm_group_setup.hpp>
#include <hvcore/detail/launch/exit_status_table.hpp>
#include <hvcore/detail/launch/rank_body.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/os/thread.hpp>
#include <hvcore/detail/support/function_ref.hpp>

namespace hvcore::detail {

/// The launcher knows each process or thread of a job by an index. The first size() indices are the
/// initial ranks, and any further ones are replacements, in the order in which they were started.
class spawned_job {
 public:
  using communicator_ptr = std::unique_ptr<communicator<shm_backend>>;

  /// `settings` and whatever `body` refers to must outlive the job. Throws usage_error if the size
  /// or the settings are not valid.
  [[gnu::cold]] spawned_job(int size, int max_replacements, const config& settings, rank_body body)
      : size_(checked_size(size)),
        settings_(settings),
        body_(body),
        exits_(size + max_replacements) {
    check(settings);
  }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const config& settings() const { return settings_; }
  exit_status_table& exits() { return exits_; }

  /// Returns the communicator of one of the initial ranks, once they have all connected.
  [[nodiscard, gnu::cold]] communicator_ptr connect(int rank, spare_rank_source* spares) const {
    return std::make_unique<communicator<shm_backend>>(
        shm_backend({rank, size_, name_}, pool_, spares), settings_);
  }

  /// Runs the body on the calling thread, and records a failure in the table under `index`.
  [[gnu::cold]] void run_rank(int index,
                              function_ref<communicator_ptr()> make_communicator) noexcept {
    // The communicator outlives the handler. This rank's failure is thus recorded before the other
    // ranks learn of it and fail in consequence.
    communicator_ptr comm;
    try {
      comm = make_communicator();
      if (const int status = body_(*comm); status != 0) {
        raise<error>({"it returned status ", status});
      }
    } catch (...) {
      const failure cause = failure::current();
      exits_.record_failure(index, cause);
      if (comm) {
        comm->shutdown(cause.what);
      }
    }
  }

  /// Runs each rank on a thread of its own, and returns when all have ended.
  [[gnu::cold]] void run_on_threads() {
    std::vector<joining_thread> threads(static_cast<std::size_t>(size_));
    for (int rank = 0; rank < size_; ++rank) {
      threads[static_cast<std::size_t>(rank)] = joining_thread([this, rank] {
        // A thread has no environment of its own, so this takes the place of the variables by which
        // a default-constructed communicator finds its group.
        const launch own{launcher::hvcore, rank, size_, name_};
        launch_of_this_thread = &own;
        run_rank(rank, [&] { return connect(rank, nullptr); });
        launch_of_this_thread = nullptr;
      });
    }
  }

 private:
  static int checked_size(int size) {
    check(shm_group{0, size, "spawn"});
    return size;
  }

  int size_;
  const config& settings_;
  rank_body body_;
  exit_status_table exits_;
  std::string name_ = concat({"spawn-", random_token()});
  std::shared_ptr<shm::mapping_pool> pool_ = shm::mapping_pool::create();
};

}  // namespace hvcore::detail
