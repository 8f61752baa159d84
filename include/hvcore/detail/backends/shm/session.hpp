// The state behind shm_backend: one rank's segment, its control and data paths, and the set-up
// operations that need a further rendezvous (fusion buffers, subgroups and recovery).
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/backends/shm/channel.hpp>
#include <hvcore/detail/backends/shm/exchange.hpp>
#include <hvcore/detail/backends/shm/failure_detector.hpp>
#include <hvcore/detail/backends/shm/movement.hpp>
#include <hvcore/detail/backends/shm/pipeline.hpp>
#include <hvcore/detail/backends/shm/reducer.hpp>
#include <hvcore/detail/backends/shm/region.hpp>
#include <hvcore/detail/backends/shm/shm_segment.hpp>
#include <hvcore/detail/bootstrap/peer_checks.hpp>
#include <hvcore/detail/bootstrap/shm_group_setup.hpp>
#include <hvcore/detail/recovery/resizable_group.hpp>
#include <hvcore/detail/recovery/shm_consensus.hpp>
#include <hvcore/detail/recovery/spare_rank_source.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/support/hash.hpp>

namespace hvcore::detail::shm {

/// A session gets its segment in attach(), and everything else in connect(). The members that the
/// hot paths use are stored in place, so that a call reaches them through one pointer.
class session final : public resizable_group {
 public:
  /// `spares` is null unless the launcher replaces lost ranks.
  [[gnu::cold]] session(shm_group group, std::shared_ptr<mapping_pool> pool,
                        spare_rank_source* spares)
      : group_(std::move(group)), pool_(std::move(pool)), spares_(spares) {
    check(group_);
  }

  session(const session&) = delete;
  session& operator=(const session&) = delete;
  [[gnu::noinline]] ~session() override = default;

  /// Holds the rendezvous with the other ranks and maps the segment.
  [[gnu::cold]] void attach(const watchdog& watch, function_ref<void()> check_health) {
    rendezvous ranks(group_.job, group_.rank, group_.size, watch, check_health);
    shm_ = std::make_unique<shm_segment>(ranks, *pool_);
  }

  [[gnu::cold]] backend_properties connect(const backend_context& context) {
    watch_ = &context.watch;
    if (!shm_) {
      attach(context.watch, [] {});
    }
    shm_->set_names(context.rank_names);
    connected_.emplace(*shm_, context);
    const auto ranks = static_cast<std::size_t>(group_.size);
    return {.place = {.rank = group_.rank,
                      .size = group_.size,
                      .local_rank = group_.rank,
                      .local_size = group_.size},
            .crowded = shm_->is_oversubscribed(),
            .chunk_size = transfers().piece_size(),
            .pack_size = 4096,
            // Every rank reads every eager payload in full, so the limit falls as ranks are added.
            .inline_size = std::max<std::size_t>(4096 / ranks, 256)};
  }

  // NOLINTBEGIN(bugprone-unchecked-optional-access): the engine calls connect() before all else.
  failure_detector& detector() { return connected_->detector; }
  exchange& control() { return connected_->control; }
  pipeline& transfers() { return connected_->transfers; }
  reducer& reductions() { return connected_->reductions; }
  channel& messages() { return connected_->messages; }
  // NOLINTEND(bugprone-unchecked-optional-access)

  [[nodiscard]] const shm_group& group() const { return group_; }
  [[nodiscard]] const watchdog& watch() const { return *watch_; }
  [[nodiscard]] const std::shared_ptr<mapping_pool>& pool() const { return pool_; }
  [[nodiscard]] spare_rank_source* spares() const { return spares_; }

  /// Throws resource_error on all ranks if one lacks the file descriptors for a rendezvous, in
  /// which this rank will have the place `next`.
  [[gnu::cold]] void check_descriptors(const shm_group& next) {
    // Rank 0 holds a connection to each other rank, and accept() needs a free descriptor to fail.
    const char own = bootstrap::has_spare_descriptors(
        next.rank == 0 ? static_cast<std::size_t>(next.size) + 1 : 2);
    std::string all(static_cast<std::size_t>(group_.size), '\0');
    const std::vector<const_bytes> sends(all.size(), bytes_of(own));
    std::vector<mutable_bytes> receives(all.size());
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      receives[rank] = {reinterpret_cast<std::byte*>(&all[rank]), 1};
    }
    alltoall(transfers(), sends, receives, 1);
    bootstrap::check_descriptors(all);
  }

  /// Makes the memory of a fusion buffer, in which every rank can reach every other rank's part.
  [[gnu::cold]] shared_block allocate(std::size_t size) {
    const auto check_health = [this] { detector().check_all_present(); };
    rendezvous ranks(next_job(0), group_.rank, group_.size, *watch_, check_health);
    const region shared =
        make_region(ranks, size, *pool_, [](const file_descriptor&, std::byte*) {});
    shared.memory->advise(MADV_HUGEPAGE);
    shared_block block{{shared.memory, shared.part(group_.rank)},
                       std::vector<std::ptrdiff_t>(static_cast<std::size_t>(group_.size))};
    for (int rank = 0; rank < group_.size; ++rank) {
      block.peer_offsets[static_cast<std::size_t>(rank)] =
          shared.part(rank) - shared.part(group_.rank);
    }
    return block;
  }

  /// Returns this rank's place in the subgroup of `members`, or a group of one if that is empty.
  /// Every rank must call it for every split, so that all keep the same count of job names.
  [[gnu::cold]] shm_group plan_subgroup(std::span<const int> members) {
    std::string job = next_job(members.empty() ? 0 : members.front());
    if (members.empty()) {
      return {};
    }
    return {index_of(group_.rank, members), static_cast<int>(members.size()), std::move(job)};
  }

  /// Runs one round of the consensus on which ranks have survived.
  vote_result agree(bool vote, const watchdog& watch) {
    return consensus_.decide(voters{*shm_, detector()}, vote, watch);
  }

  /// Returns this rank's place in the group of the survivors, as of the last agree(). Any spare
  /// ranks are invited to join that group behind the survivors.
  shm_group plan_regroup() {
    const std::vector<int> survivors = consensus_.members(voters{*shm_, detector()});
    const std::uint64_t job = hasher(shm_->state(0).token).add(consensus_.round()).value();
    const int size = static_cast<int>(survivors.size()) + invite_spares(survivors, job);
    return {index_of(group_.rank, survivors), size, concat({job})};
  }

  /// Throws if a rank of the group that plan_regroup() returned will not come to its rendezvous.
  void check_regroup() {
    consensus_.check_members(voters{*shm_, detector()});
    if (spares_ != nullptr) {
      spares_->check_claimed();
    }
  }

  [[nodiscard]] std::string_view library() const override { return shm_library; }

  void retire() override { shm_->state(group_.rank).detached.store(true); }

  /// Returns what detail::launcher_indices promises. The session must be attached.
  [[nodiscard]] std::vector<int> launcher_indices() const {
    std::vector<int> indices;
    for (int rank = 0; spares_ != nullptr && rank < group_.size; ++rank) {
      indices.push_back(spares_->index_of_process(shm_->state(rank).process.pid));
    }
    return indices;
  }

 private:
  struct connected_state {
    [[gnu::cold]] connected_state(const shm_segment& shm, const backend_context& context)
        : detector(shm),
          control(shm, detector),
          transfers(shm, detector, context.watch, context.settings.chunk_size),
          reductions(transfers),
          messages(shm, detector, control.interrupt_flag()) {}

    failure_detector detector;
    exchange control;
    pipeline transfers;
    reducer reductions;
    channel messages;
  };

  /// Presents the segment to shm_consensus as a voting_group.
  struct voters {
    [[nodiscard]] int rank() const { return shm.rank(); }
    [[nodiscard]] int size() const { return shm.size(); }
    [[nodiscard]] vote_word& vote_of(int voter) const { return shm.state(voter).vote; }
    [[nodiscard]] bool can_vote(int voter) const { return detector.can_recover(voter); }

    const shm_segment& shm;
    const failure_detector& detector;
  };

  /// Has the lost ranks replaced, and returns how many spare ranks will meet the `survivors` under
  /// the name `job`.
  int invite_spares(const std::vector<int>& survivors, std::uint64_t job) {
    if (spares_ == nullptr) {
      return 0;
    }
    std::vector<pid_t> lost;
    for (int rank = 0; rank < group_.size; ++rank) {
      // A rank that destroyed its communicator is not lost, and must not be killed. It may have
      // finished its work and be saving the result.
      if (!std::binary_search(survivors.data(), survivors.data() + survivors.size(), rank) &&
          !shm_->state(rank).detached.load()) {
        lost.push_back(shm_->state(rank).process.pid);
      }
    }
    const int count = spares_->claim_spares(lost);
    if (group_.rank == survivors.front()) {
      spares_->invite_claimed(job, static_cast<int>(survivors.size()));
    }
    return count;
  }

  /// Returns a new job name for a rendezvous whose rank 0 is `leader`. All its ranks compute the
  /// same name, and no other rendezvous uses it.
  std::string next_job(int leader) {
    return concat({shm_->state(0).token, "/", ++job_count_, "/", leader});
  }

  shm_group group_;
  std::shared_ptr<mapping_pool> pool_;
  spare_rank_source* spares_;
  shm_consensus consensus_;
  const watchdog* watch_ = nullptr;
  std::uint64_t job_count_ = 0;
  std::unique_ptr<shm_segment> shm_;
  std::optional<connected_state> connected_;
};

}  // namespace hvcore::detail::shm
