// The layout of the shared memory through which the ranks of one communicator talk. Each rank has a
// part of it, which holds a rank_state and then the slots that carry tensor data.
//
// Every atomic operation in this folder is sequentially consistent (seq_cst) unless a comment says
// why less will do. Where no comment says why seq_cst is needed, the path is a rare one and relies
// only on acquire and release.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/backends/shm/packet_queue.hpp>
#include <hvcore/detail/backends/shm/region.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/os/cpu_set.hpp>
#include <hvcore/detail/os/futex.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/support/bytes.hpp>
#include <hvcore/detail/support/function_ref.hpp>
#include <hvcore/detail/support/record.hpp>

namespace hvcore::detail::shm {

/// Words that change independently lie this far apart, to avoid false sharing. It is two cache
/// lines because processors fetch lines in pairs.
inline constexpr std::size_t interference_size = 128;

/// A count that one rank raises and the others read. It may wrap around.
using counter = std::atomic<std::uint32_t>;

using rank_predicate = function_ref<bool(int)>;

/// Holds one rank's control message for one round of negotiation.
struct alignas(interference_size) mailbox {
  counter round;
  std::uint32_t size;
  std::array<std::byte, max_message_size> bytes;
};

/// Whether a rank still takes part in collectives and, if it does not, how it stopped.
enum class rank_status : std::uint8_t { present, left, failed };

/// What the failure detectors of all ranks share, so that a wait costs each rank the same whatever
/// their number.
struct group_health {
  /// The number of ranks that have left or failed. A rank raises it before it changes its status.
  counter departures;

  /// A rank that was found dead, plus 1. It is 0 until then.
  std::atomic<int> dead_rank;

  /// When the next probe of the liveness locks is due. The rank that advances this does the probe.
  std::atomic<clock::time_point> next_probe;
};

/// The start of each rank's part of the segment. Only that rank writes it, except for `awaited`,
/// `waker_core`, `vote`, `health` and `packets`.
struct rank_state {
  /// The futex on which the rank sleeps. It is 0 while the rank is awake. Otherwise it is 1 plus
  /// the rank that should wake it, or `any_waker`.
  alignas(interference_size) futex_word awaited;
  static constexpr std::uint32_t any_waker = ~std::uint32_t{0};

  /// The core from which the rank was woken, or a negative number if that is unknown. Accesses are
  /// relaxed, because the value only guides how the rank polls.
  std::atomic<int> waker_core;

  /// The number of chunks that the rank has written to its own slots.
  alignas(interference_size) counter filled;

  /// The number of chunks that the rank has finished with in the other ranks' slots.
  alignas(interference_size) counter consumed;

  /// Only that of rank 0 is used.
  alignas(interference_size) group_health health;

  alignas(interference_size) std::atomic<rank_status> status;

  /// Set when the rank destroys its communicator or retires. It then never calls shrink().
  std::atomic<bool> detached;

  /// The rank's vote in a recovery. See shm_consensus.
  std::atomic<std::uint32_t> vote;

  process_identity process;

  /// A random number. That of rank 0 identifies the segment.
  std::uint64_t token;

  /// The cores on which the rank may run.
  cpu_set cpus;

  /// Once `status` is `failed`, these hold the serialised error that the other ranks should throw.
  std::uint32_t abort_message_size;
  std::array<char, 8192> abort_message;

  /// This must be a power of two, so that the mailboxes stay in sequence when the round wraps.
  static constexpr std::uint32_t mailbox_count = 4;
  std::array<mailbox, mailbox_count> mailboxes;

  /// The packets of the messages that other ranks send to this one.
  packet_queue packets;
};

/// One rank's mapping of the segment. It gives access to the state and the slots of every rank.
class shm_segment {
 public:
  /// Each rank has this many slots. A slot is the buffer for one chunk of a transfer.
  static constexpr std::size_t slot_count = 3;

  /// Creates the segment together with the other ranks of `ranks`. Each rank initialises its state
  /// and takes its liveness lock before any rank returns, so that no rank is taken for dead because
  /// it is slow to start.
  [[gnu::cold]] shm_segment(rendezvous& ranks, mapping_pool& pool)
      : rank_(ranks.rank()), size_(ranks.size()) {
    const auto prepare = [&](const file_descriptor& shared_file, std::byte* own_part) {
      liveness_lock::hold(shared_file, rank_);
      auto* own = new (own_part) rank_state;
      own->process = process_identity::own();
      own->token = random_token();
      own->cpus = cpu_set::allowed();
    };
    region_ = make_region(ranks, slots_offset + slot_count * slot_size(), pool, prepare);
    first_part_ = region_.part(0);
  }

  shm_segment(const shm_segment&) = delete;
  shm_segment& operator=(const shm_segment&) = delete;

  /// Sets `detached` before the file is closed. Closing it releases the liveness locks of the whole
  /// process, and the flag tells the failure detector that this is not a death.
  ~shm_segment() { state(rank_).detached.store(true); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Returns the memory file, on which the ranks hold their liveness locks.
  [[nodiscard]] const file_descriptor& file() const { return region_.file; }

  [[nodiscard]] rank_state& state(int rank) const {
    return *std::launder(reinterpret_cast<rank_state*>(part(rank)));
  }

  /// A slot holds one piece for each rank. Pieces have at most 64 KiB, so that they stay in the
  /// second-level cache.
  [[nodiscard]] std::size_t slot_size() const {
    return std::min<std::size_t>(static_cast<std::size_t>(size_) << 16, 1 << 19);
  }

  [[nodiscard]] std::byte* slot(int rank, std::size_t index) const {
    return part(rank) + slots_offset + index * slot_size();
  }

  /// Returns whether there are more ranks than cores on which they may run.
  [[nodiscard, gnu::cold]] bool is_oversubscribed() const {
    cpu_set all;
    for (int rank = 0; rank < size_; ++rank) {
      all.unite(state(rank).cpus);
    }
    return all.count() < size_;
  }

  /// Sets the numbers by which errors and reports call the ranks. See backend_context::rank_names.
  void set_names(std::span<const int> names) { names_ = names; }

  [[nodiscard]] int name_of(int rank) const {
    return names_.empty() ? rank : names_[static_cast<std::size_t>(rank)];
  }

  /// Returns the names of the ranks for which `holds` is true, for a report.
  [[nodiscard, gnu::cold]] std::vector<int> names_where(rank_predicate holds) const {
    std::vector<int> names;
    for (int rank = 0; rank < size_; ++rank) {
      if (holds(rank)) {
        names.push_back(name_of(rank));
      }
    }
    return names;
  }

 private:
  static constexpr std::size_t slots_offset = round_up(sizeof(rank_state), 4096);

  [[nodiscard]] std::byte* part(int rank) const {
    return first_part_ + static_cast<std::size_t>(rank) * region_.part_stride;
  }

  int rank_;
  int size_;
  std::span<const int> names_;
  region region_;
  std::byte* first_part_ = nullptr;
};

}  // namespace hvcore::detail::shm
