#pragma once

#include <sched.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/backends/mesh/post.hpp>
#include <hvcore/backends/mpi/runtime.hpp>
#include <hvcore/backends/mpi/wire.hpp>
#include <hvcore/support/buffer.hpp>

namespace hvcore::detail::mpi {

/// The MPI type in which MPI reduces `type` as hvcore promises, or MPI_DATATYPE_NULL. The engine
/// does the rest with its own kernels:
/// - MPI has no half types, and an operator of ours would round at every step;
/// - Open MPI's vectorised sums of 8- and 16-bit integers saturate instead of wrapping;
/// - MPI's minimum and maximum may lose a NaN, and some libraries compare unsigned as signed.
inline MPI_Datatype native_type(element_type type, reduce_op op) {
  const bool compares = op == reduce_op::min || op == reduce_op::max;
  switch (type) {
    case element_type::int32:
      return compares ? MPI_INT32_T : MPI_UINT32_T;  // Unsigned wraps where signed is undefined.
    case element_type::int64:
      return compares ? MPI_INT64_T : MPI_UINT64_T;
    case element_type::uint32:
      return compares ? MPI_DATATYPE_NULL : MPI_UINT32_T;
    case element_type::uint64:
      return compares ? MPI_DATATYPE_NULL : MPI_UINT64_T;
    case element_type::float32:
      return compares ? MPI_DATATYPE_NULL : MPI_FLOAT;
    case element_type::float64:
      return compares ? MPI_DATATYPE_NULL : MPI_DOUBLE;
    default:
      return MPI_DATATYPE_NULL;
  }
}

inline MPI_Op native_op(reduce_op op) {
  switch (op) {
    case reduce_op::min:
      return MPI_MIN;
    case reduce_op::max:
      return MPI_MAX;
    case reduce_op::product:
      return MPI_PROD;
    default:
      return MPI_SUM;
  }
}

/// The data collectives. No MPI call gets more than `chunk_size` bytes for or from one rank, so
/// counts fit in an int. All are non-blocking, so that waits can be watched.
class transfers {
 public:
  transfers(comm_handle comm, mesh::post<wire>& mail, const watchdog& watch, std::size_t chunk_size)
      : comm_(std::move(comm)), post_(mail), watch_(watch), chunk_size_(chunk_size) {}

  [[nodiscard]] MPI_Comm comm() const { return comm_.get(); }

  void broadcast(mutable_bytes data, int root) {
    for (std::size_t first = 0; first < data.size(); first += chunk_size_) {
      const mutable_bytes part = window(data, first, chunk_size_);
      complete([&] {
        check(MPI_Ibcast(part.data(), count_of(part), MPI_BYTE, root, comm(), next_request()),
              "MPI_Ibcast");
      });
    }
  }

  void allgather(const_bytes input, std::byte* output, std::span<const std::size_t> offsets) {
    copy_bytes(output + offsets[static_cast<std::size_t>(post_.rank())], input.data(),
               input.size());
    const std::size_t ranks = offsets.size() - 1;
    if (offsets.back() > std::min(ranks * chunk_size_, max_chunk_size)) {
      for (std::size_t rank = 0; rank < ranks; ++rank) {
        broadcast({output + offsets[rank], output + offsets[rank + 1]}, static_cast<int>(rank));
      }
      return;
    }
    counts_.resize(ranks);
    displacements_.resize(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      counts_[rank] = static_cast<int>(offsets[rank + 1] - offsets[rank]);
      displacements_[rank] = static_cast<int>(offsets[rank]);
    }
    complete([&] {
      check(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, output, counts_.data(),
                            displacements_.data(), MPI_BYTE, comm(), next_request()),
            "MPI_Iallgatherv");
    });
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives) {
    start_alltoall(sends, receives, chunk_size_);
    finish_oldest();
  }

  /// Over TCP a longer message waits for an answer, which is stuck behind the other side's data,
  /// and the link falls idle.
  static constexpr std::size_t longest_eager_message = 60 << 10;

  void start_alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                      std::size_t piece = longest_eager_message) {
    begin([&] {
      for (int distance = 1; distance < post_.size(); ++distance) {
        swap(sends[static_cast<std::size_t>(rank_at(distance))],
             receives[static_cast<std::size_t>(rank_at(-distance))], distance, piece);
      }
    });
    const auto self = static_cast<std::size_t>(post_.rank());
    copy_bytes(receives[self].data(), sends[self].data(), receives[self].size());
  }

  void finish_oldest() {
    const int count = steps_.front();
    or_end_the_job([&] { await_requests(count); });
    requests_.erase(requests_.begin(), requests_.begin() + count);
    steps_.erase(steps_.begin());
    post_.finish_step();
  }

  /// For a rank that is leaving because of `notice`.
  void check_all_finished(const failure* notice) {
    if (!steps_.empty()) {
      or_end_the_job([&] { (notice != nullptr ? *notice : rank_left(post_.rank())).raise(); });
    }
  }

  /// The engine has cut the array to the chunk size.
  void reduce(const std::byte* input, std::byte* output, std::size_t count, element_type type,
              reduce_op op, int root) {
    const bool is_wide = type == element_type::int64 || type == element_type::uint64 ||
                         type == element_type::float64;
    const arithmetic how{native_type(type, op), native_op(op), is_wide ? 8U : 4U};
    const std::size_t size = count * how.element_size;
    const auto ranks = static_cast<std::size_t>(post_.size());
    if (root == all_ranks && ranks > 1 && size / ranks >= least_ring_share) {
      return allreduce_in_a_ring({input, size}, {output, size}, how);
    }
    const bool gets_result = root == all_ranks || root == post_.rank();
    // MPI wants MPI_IN_PLACE on all ranks or none, and ranks may differ in that.
    copy_bytes(output, input, gets_result ? size : 0);
    const auto length = static_cast<int>(count);
    complete([&] {
      if (root == all_ranks) {
        check(
            MPI_Iallreduce(MPI_IN_PLACE, output, length, how.type, how.op, comm(), next_request()),
            "MPI_Iallreduce");
      } else {
        check(MPI_Ireduce(gets_result ? MPI_IN_PLACE : input, gets_result ? output : nullptr,
                          length, how.type, how.op, root, comm(), next_request()),
              "MPI_Ireduce");
      }
    });
  }

  static constexpr std::size_t max_chunk_size = std::size_t{1} << 30;

 private:
  struct arithmetic {
    MPI_Datatype type;
    MPI_Op op;
    std::size_t element_size;
  };

  static constexpr std::size_t least_ring_share = 8 << 10;

  static int count_of(const_bytes part) { return static_cast<int>(part.size()); }

  [[nodiscard]] int rank_at(int distance) const {
    return (post_.rank() + post_.size() + distance) % post_.size();
  }

  /// Libraries tune their blocking allreduce, which cannot be watched, and not the other: Open
  /// MPI's takes twice as long. This is what the blocking ones do for long arrays.
  void allreduce_in_a_ring(const_bytes input, mutable_bytes output, const arithmetic& how) {
    const std::size_t share =
        round_up(divide_up(input.size(), static_cast<std::size_t>(post_.size())), cache_line);
    const auto share_of = [&](auto array, int distance) {
      return window(array, static_cast<std::size_t>(rank_at(distance)) * share, share);
    };
    const auto pass_on = [&](const_bytes outgoing, mutable_bytes incoming) {
      complete([&] { swap(outgoing, incoming, 1, chunk_size_); });
    };
    const bool in_place = input.data() == output.data();
    std::byte* const spare = in_place ? spare_.reserve(share) : nullptr;
    for (int turn = 0; turn + 1 < post_.size(); ++turn) {
      const mutable_bytes sum = share_of(output, -turn - 1);
      pass_on(share_of(turn == 0 ? input : const_bytes(output), -turn),
              in_place ? mutable_bytes(spare, sum.size()) : sum);
      const std::byte* const term = in_place ? spare : share_of(input, -turn - 1).data();
      const auto count = static_cast<int>(sum.size() / how.element_size);
      check(count != 0 ? MPI_Reduce_local(term, sum.data(), count, how.type, how.op) : MPI_SUCCESS,
            "MPI_Reduce_local");
    }
    for (int turn = 0; turn + 1 < post_.size(); ++turn) {
      pass_on(share_of(output, 1 - turn), share_of(output, -turn));
    }
  }

  MPI_Request* next_request() {
    ++steps_.back();
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  /// With the ranks at `distance` ahead and behind. Sends go first: posting a receive may copy a
  /// whole message that is already on offer, and its sender would stand idle meanwhile.
  void swap(const_bytes outgoing, mutable_bytes incoming, int distance, std::size_t piece) {
    for (std::size_t first = 0; first < outgoing.size(); first += piece) {
      const const_bytes part = window(outgoing, first, piece);
      check(MPI_Isend(part.data(), count_of(part), MPI_BYTE, rank_at(distance), 0, comm(),
                      next_request()),
            "MPI_Isend");
    }
    for (std::size_t first = 0; first < incoming.size(); first += piece) {
      const mutable_bytes part = window(incoming, first, piece);
      check(MPI_Irecv(part.data(), count_of(part), MPI_BYTE, rank_at(-distance), 0, comm(),
                      next_request()),
            "MPI_Irecv");
    }
  }

  /// MPI cannot cancel a transfer, and an exception would hand the caller memory that MPI may still
  /// write to. So a step that cannot finish ends the job, saying why.
  template <class Attempt>
  void or_end_the_job(Attempt attempt) {
    try {
      attempt();
    } catch (const error& cause) {
      watch_.log(log_level::error,
                 concat({cause.what(), " (MPI cannot cancel a transfer, so the job ends here)"}));
      MPI_Abort(comm(), 1);
      throw;
    }
  }

  template <class Start>
  void begin(Start start) {
    steps_.push_back(0);
    or_end_the_job(start);
  }

  template <class Start>
  void complete(Start start) {
    begin(start);
    finish_oldest();
  }

  void await_requests(int count) {
    const auto all_done = [&] {
      int done = 0;
      check(MPI_Testall(count, requests_.data(), &done, MPI_STATUSES_IGNORE), "MPI_Testall");
      return done != 0;
    };
    const auto rest = [&](seconds waited) {
      // Polling is what moves the data, so sleep only once the step has lasted too long for that.
      if (waited < seconds(0.05)) {
        ::sched_yield();
        return;
      }
      post_.check_notices();
      post_.answer_roll_call();
      std::this_thread::sleep_for(std::min(waited / 1000, seconds(2e-3)));
    };
    watch_.wait_until(all_done, rest, [&] { return post_.call_roll(); });
  }

  comm_handle comm_;
  mesh::post<wire>& post_;
  const watchdog& watch_;
  std::size_t chunk_size_;
  std::vector<MPI_Request> requests_;  // Of the steps under way, oldest first.
  std::vector<int> steps_;             // How many each has.
  scratch_buffer spare_;
  std::vector<int> counts_;
  std::vector<int> displacements_;
};

}  // namespace hvcore::detail::mpi
