// How a spare process joins the survivors of a recovery and becomes a rank.
#pragma once

#include <chrono>
#include <cstdint>
#include <utility>

#include <hvcore/backends/shm.hpp>
#include <hvcore/communicator.hpp>
#include <hvcore/detail/backends/shm/region.hpp>
#include <hvcore/detail/launch/spare_rank_pool.hpp>
#include <hvcore/detail/os/futex.hpp>
#include <hvcore/detail/recovery/regroup.hpp>

namespace hvcore::detail {

/// This is a class so that the communicator can make it a friend.
class replacement_rank {
 public:
  /// Waits for an invitation to the process `index`, and returns a communicator once the survivors
  /// have all agreed to keep it. The wait has no limit of its own, because the supervisor kills the
  /// spares when the job is over.
  static communicator<shm_backend> join(spare_rank_pool& pool, int index, const config& settings) {
    spare_rank_pool::entry& own = pool[index];
    for (std::uint32_t seen = 0;;) {
      while (own.invitation_count == seen) {
        futex_wait(own.invitation_count, seen, std::chrono::hours(1));
      }
      seen = own.invitation_count;
      try {
        communicator<shm_backend> comm = accept(pool, index, seen, settings);
        // The survivors may already have evicted this process, and that must not be undone.
        auto expected = process_state::spare;
        own.state.compare_exchange_strong(expected, process_state::active);
        return comm;
      } catch (const error&) {  // NOLINT(bugprone-empty-catch): the survivors will invite it again.
      }
    }
  }

 private:
  static communicator<shm_backend> accept(spare_rank_pool& pool, int index,
                                          std::uint32_t invitation, const config& settings) {
    const spare_rank_pool::entry& own = pool[index];
    shm_backend backend({own.rank, own.size, concat({own.job.load()})}, shm::mapping_pool::create(),
                        &pool);
    backend.rendezvous(watchdog(settings), [&] {
      if (own.invitation_count != invitation) {
        raise<error>({"the invitation is out of date"});
      }
    });
    group_origin origin{.root_ranks = launcher_indices<shm_backend>::of(backend),
                        .is_replacement = true};
    communicator<shm_backend> comm(std::move(backend), settings, std::move(origin));
    engine_api::admit_replacements(comm.engine());
    return comm;
  }
};

}  // namespace hvcore::detail
