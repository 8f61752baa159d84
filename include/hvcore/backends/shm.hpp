// The shared-memory backend, for ranks on one Linux host. It needs no library and no launcher.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/bootstrap/shm_group.hpp>
#include <hvcore/detail/recovery/resizable_group.hpp>
#include <hvcore/detail/recovery/spare_rank_source.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/transport/transport.hpp>
#include <hvcore/version.hpp>

namespace hvcore {

namespace detail::shm {
class mapping_pool;
class session;
}  // namespace detail::shm

/// Connects the processes or threads of one Linux host through shared memory. Each element is
/// reduced in rank order, so results are the same on every rank and from run to run.
///
/// Construct one and pass it to a communicator, which connects it. Constructing a backend does not
/// involve the other ranks. Its member functions are for the communicator to call, and
/// <hvcore/backend.hpp> has their full contracts. The class is move-only.
class shm_backend {
 public:
  /// Takes the group from the environment: from mpirun, srun or torchrun, or from HVCORE_RANK,
  /// HVCORE_SIZE and HVCORE_JOB. If nothing describes a group, this rank forms a group of one.
  /// Throws usage_error if the description is incomplete or the job spans several hosts.
  shm_backend();

  /// Makes this rank a member of `group`. Throws usage_error if the rank or the size is out of
  /// range, or if a group of several ranks has no job name.
  explicit shm_backend(shm_group group);

  /// This constructor is for spawn(). Ranks that are threads share one `pool`. If `spares` is not
  /// null, it supplies replacements for lost ranks, and must outlive the backend.
  shm_backend(shm_group group, std::shared_ptr<detail::shm::mapping_pool> pool,
              detail::spare_rank_source* spares = nullptr);

  shm_backend(shm_backend&& other) noexcept;
  shm_backend& operator=(shm_backend&& other) noexcept;
  ~shm_backend();

  /// Finds the other ranks and maps the shared memory, ahead of connect(). It is for a caller that
  /// has its own way to detect a lost rank: `check_health` is called during the wait, and should
  /// throw if the wait cannot succeed.
  void rendezvous(const watchdog& watch, detail::function_ref<void()> check_health);

  /// Another name for rendezvous().
  void form_team(const watchdog& watch, detail::function_ref<void()> check_health) {
    rendezvous(watch, check_health);
  }

  /// Holds the rendezvous, unless that has been done, and prepares for exchanges and transfers.
  backend_properties connect(const backend_context& context);

  /// Publishes this rank's control message for the next round of negotiation. It does not block.
  void start_exchange(const_bytes message);

  /// Returns the messages of all ranks, in rank order, or none if some have yet to arrive.
  exchange_result poll_exchange();

  /// Returns whether another rank has started the next exchange.
  [[nodiscard]] bool exchange_requested() const;

  /// Sleeps until there is news of an exchange, for at most `limit`. Throws if a rank is lost.
  void idle(seconds limit);

  /// Ends the current idle(), or else the next. Any thread may call it.
  void interrupt();

  /// Returns the ranks that have not started the current exchange.
  [[nodiscard]] std::vector<int> absent_ranks() const;

  /// Throws if another rank has died or failed. Any thread may call it, and it does not block.
  void check_peers();

  /// Returns the channel that carries send() and recv().
  message_channel* messages();

  /// Sets how many bytes a rank passes to each other rank in one step of a transfer.
  void set_chunk_size(std::size_t size);

  /// Copies the root's `data` to every rank.
  void broadcast(mutable_bytes data, int root);

  /// Sends `sends[r]` to each rank r and fills `receives[r]` from it. An allgather goes through
  /// this too, because memory that one rank reads moves faster than memory that all ranks read.
  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest);

  /// Reduces the `segments` across all ranks, straight from the tensors.
  void allreduce(const reduction& how, std::span<const segment> segments);

  /// Reduces every rank's `shards[r]` into the `output` of rank r.
  void reducescatter(const reduction& how, std::span<const const_bytes> shards, std::byte* output);

  /// Allocates `size` bytes for each rank, which all ranks map, so that reductions in them are
  /// zero-copy. Every rank must call it. Throws resource_error if the memory cannot be had.
  shared_block allocate(std::size_t size);

  /// Returns a backend for the subgroup of `members`. Every rank must call it.
  shm_backend split(std::span<const int> members);

  /// Tells the other ranks that this one is gone. Those that wait for it throw `*cause`, or a
  /// peer_error if `cause` is null.
  void leave(const failure* cause);

  /// After leave(), decides with the other survivors who is left and whether all voted yes. Throws
  /// timeout_error on a rank that came too late. The options do not matter here, because ranks on
  /// one host cannot be partitioned and so need no quorum.
  vote_result agree(bool vote, const shrink_options& options, const watchdog& watch);

  /// Returns a backend for the survivors of the last agree(), followed by any replacements.
  shm_backend regroup(const watchdog& watch);

  /// This function is for `membership`. It returns null if spawn() replaces lost ranks.
  detail::resizable_group* resizable();

 private:
  friend struct detail::launcher_indices<shm_backend>;

  /// Looks for dead ranks at once, which check_peers() does only every so often. Returns them.
  friend std::vector<int> probe_liveness(shm_backend& backend);

  /// Makes the other ranks throw `cause`. It is safe while another thread is using the backend.
  friend void publish_failure(shm_backend& backend, const failure& cause);

  std::unique_ptr<detail::shm::session> session_;
};

template <>
struct detail::launcher_indices<shm_backend> {
  static std::vector<int> of(const shm_backend& backend);
};

#if defined(HVCORE_SEPARATE_COMPILATION)
extern template class detail::transport_for<shm_backend>;
#endif

}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/shm_backend.hpp>
#endif
