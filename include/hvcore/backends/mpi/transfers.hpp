#pragma once

#include <sched.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/backends/mpi/post.hpp>
#include <hvcore/backends/mpi/runtime.hpp>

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
  transfers(comm_handle comm, post& mail, const watchdog& watch, std::size_t chunk_size)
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

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) {
    const auto self = static_cast<std::size_t>(post_.rank());
    copy_bytes(receives[self].data(), sends[self].data(), receives[self].size());
    for (std::size_t first = 0; first < largest; first += chunk_size_) {
      complete([&] {
        for (int distance = 1; distance < post_.size(); ++distance) {
          const int from = (post_.rank() + post_.size() - distance) % post_.size();
          const int to = (post_.rank() + distance) % post_.size();
          receive(window(receives[static_cast<std::size_t>(from)], first, chunk_size_), from);
          send(window(sends[static_cast<std::size_t>(to)], first, chunk_size_), to);
        }
      });
    }
  }

  /// The engine has cut the array to the chunk size.
  void reduce(const std::byte* input, std::byte* output, std::size_t count, element_type type,
              reduce_op op, int root) {
    const bool gets_result = root == all_ranks || root == post_.rank();
    // MPI wants MPI_IN_PLACE on all ranks or none, and ranks may differ in that.
    if (gets_result) {
      const bool is_wide = type == element_type::int64 || type == element_type::uint64 ||
                           type == element_type::float64;
      copy_bytes(output, input, count * (is_wide ? 8 : 4));
    }
    MPI_Datatype datatype = native_type(type, op);
    const auto length = static_cast<int>(count);
    complete([&] {
      if (root == all_ranks) {
        check(MPI_Iallreduce(MPI_IN_PLACE, output, length, datatype, native_op(op), comm(),
                             next_request()),
              "MPI_Iallreduce");
      } else {
        check(MPI_Ireduce(gets_result ? MPI_IN_PLACE : input, gets_result ? output : nullptr,
                          length, datatype, native_op(op), root, comm(), next_request()),
              "MPI_Ireduce");
      }
    });
  }

  static constexpr std::size_t max_chunk_size = std::size_t{1} << 30;

 private:
  static int count_of(const_bytes part) { return static_cast<int>(part.size()); }

  MPI_Request* next_request() { return &requests_.emplace_back(MPI_REQUEST_NULL); }

  void send(const_bytes part, int rank) {
    if (!part.empty()) {
      check(MPI_Isend(part.data(), count_of(part), MPI_BYTE, rank, 0, comm(), next_request()),
            "MPI_Isend");
    }
  }

  void receive(mutable_bytes part, int rank) {
    if (!part.empty()) {
      check(MPI_Irecv(part.data(), count_of(part), MPI_BYTE, rank, 0, comm(), next_request()),
            "MPI_Irecv");
    }
  }

  /// Runs one step. MPI cannot cancel a collective, and an exception would hand the caller memory
  /// that MPI may still write to. So a step that cannot finish ends the job, saying why.
  template <class Start>
  void complete(Start start) {
    requests_.clear();
    try {
      start();
      await_requests();
    } catch (const error& cause) {
      watch_.log(log_level::error,
                 concat({cause.what(), " (MPI cannot cancel a transfer, so the job ends here)"}));
      MPI_Abort(comm(), 1);
      throw;
    }
    post_.finish_step();
  }

  void await_requests() {
    const auto all_done = [&] {
      int done = 0;
      const auto count = static_cast<int>(requests_.size());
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
  post& post_;
  const watchdog& watch_;
  std::size_t chunk_size_;
  std::vector<MPI_Request> requests_;
  std::vector<int> counts_;
  std::vector<int> displacements_;
};

}  // namespace hvcore::detail::mpi
