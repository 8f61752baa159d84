// The collectives on GPU memory for nccl_backend.
#pragma once

#include <nccl.h>

#include <chrono>
#include <cstddef>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <hvcore/detail/backends/cuda/device_ops.hpp>

namespace hvcore::detail {

/// Serialises calls into NCCL. Default visibility keeps it one for the whole process, even if the
/// process's libraries hide their symbols.
[[gnu::visibility("default")]] inline std::mutex nccl_mutex;

}  // namespace hvcore::detail

namespace HVCORE_CUDA_NAMESPACE {

/// This version introduced non-blocking communicators.
inline constexpr int oldest_nccl_version = 21400;
static_assert(NCCL_VERSION_CODE >= oldest_nccl_version, "hvcore: NCCL 2.14 or later is needed");

/// Returns NCCL's name for `type`, if NCCL's reduction gives the results that hvcore promises. The
/// engine does all other reductions with its own kernels.
inline std::optional<ncclDataType_t> nccl_type(element_type type, reduce_op op) {
  // NCCL's minimum and maximum can lose a NaN.
  const bool compares = op == reduce_op::min || op == reduce_op::max;
  switch (type) {
    case element_type::int8:
      return ncclInt8;
    case element_type::uint8:
      return ncclUint8;
    case element_type::int32:
      return ncclInt32;
    case element_type::uint32:
      return ncclUint32;
    case element_type::int64:
      return ncclInt64;
    case element_type::uint64:
      return ncclUint64;
    case element_type::float32:
      return compares ? std::nullopt : std::optional(ncclFloat32);
    case element_type::float64:
      return compares ? std::nullopt : std::optional(ncclFloat64);
    // NCCL rounds half types after every step, and lacks the other types.
    case element_type::float16:
    case element_type::bfloat16:
    case element_type::int16:
    case element_type::uint16:
    case element_type::boolean:
    case element_type::opaque:
      break;
  }
  return std::nullopt;
}

/// Returns NCCL's name for `op`, if a backend is ever asked for that operation.
inline std::optional<ncclRedOp_t> nccl_op(reduce_op op) {
  switch (op) {
    case reduce_op::sum:
      return ncclSum;
    case reduce_op::min:
      return ncclMin;
    case reduce_op::max:
      return ncclMax;
    case reduce_op::product:
      return ncclProd;
    case reduce_op::average:
    case reduce_op::adasum:
      break;
  }
  return std::nullopt;
}

/// Owns an NCCL communicator. That is made non-blocking, so that every wait for it goes through the
/// watchdog, and so that it can be aborted when a rank is lost.
class nccl_ops final : public device_ops {
 public:
  template <class Host>
  static std::unique_ptr<nccl_ops> connect(Host& /*host*/, const ops_context& context) {
    return std::make_unique<nccl_ops>(context);
  }

  explicit nccl_ops(const ops_context& context) : device_ops(context) {
    compare_versions();
    ncclUniqueId id{};
    group().all_or_none<backend_error>([&] {
      if (self() == 0) {
        check_nccl(ncclGetUniqueId(&id), "start");
      }
    });
    group().ops().broadcast({reinterpret_cast<std::byte*>(&id), sizeof(id)}, 0);
    ncclConfig_t options = NCCL_CONFIG_INITIALIZER;
    options.blocking = 0;
    ncclComm_t comm = nullptr;
    const ncclResult_t result = locked(
        [&] { return ncclCommInitRankConfig(&comm, place().size, id, place().rank, &options); });
    comm_.reset(comm);
    settle(result, "connect the ranks (it needs a GPU for each; cuda_ipc_backend can share one)");
  }

  [[nodiscard]] std::size_t transfer_size() const override {
    return group().chunk_size(device_ops::transfer_size());
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t /*largest*/) override {
    copy_own(sends, receives);
    enqueue("queue an alltoall", [&](cudaStream_t on) {
      for (std::size_t rank = 0; rank < ranks(); ++rank) {
        const auto peer = static_cast<int>(rank);
        if (const const_bytes part = sends[rank]; rank != self() && !part.empty()) {
          check_nccl(ncclSend(part.data(), part.size(), ncclUint8, peer, comm_.get(), on), "send");
        }
        if (const mutable_bytes part = receives[rank]; rank != self() && !part.empty()) {
          check_nccl(ncclRecv(part.data(), part.size(), ncclUint8, peer, comm_.get(), on),
                     "receive");
        }
      }
    });
  }

  void broadcast(mutable_bytes data, int root) override {
    enqueue("queue a broadcast", [&](cudaStream_t on) {
      check_nccl(
          ncclBroadcast(data.data(), data.data(), data.size(), ncclUint8, root, comm_.get(), on),
          "broadcast");
    });
  }

  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    for (std::size_t rank = 0; rank <= ranks(); ++rank) {
      if (offsets[rank] != rank * offsets[1]) {
        // ncclAllGather() needs the same length from every rank.
        return allgather_by_alltoall(input, output, offsets);
      }
    }
    enqueue("queue an allgather", [&](cudaStream_t on) {
      check_nccl(ncclAllGather(input.data(), output, input.size(), ncclUint8, comm_.get(), on),
                 "gather");
    });
  }

  bool reduces_array(element_type type, reduce_op op) override {
    return nccl_type(type, op) && nccl_op(op);
  }

  void reduce_array(const std::byte* input, std::byte* output, std::size_t count, element_type type,
                    reduce_op op, int root) override {
    const std::optional<ncclDataType_t> found_type = nccl_type(type, op);
    const std::optional<ncclRedOp_t> found_op = nccl_op(op);
    if (!found_type || !found_op) {
      raise_missing_operation("reduce_array");
    }
    const ncclDataType_t native = *found_type;
    const ncclRedOp_t native_op = *found_op;
    enqueue("queue a reduction", [&](cudaStream_t on) {
      check_nccl(root == all_ranks
                     ? ncclAllReduce(input, output, count, native, native_op, comm_.get(), on)
                     : ncclReduce(input, output, count, native, native_op, root, comm_.get(), on),
                 "reduce");
    });
  }

  void check_health() override { settle(state_of(comm_.get()), "finish a collective"); }

  /// When a rank aborts, its kernels stop waiting and pass on whatever data they have.
  [[nodiscard]] bool confirm_success() const override { return group().try_check_peers(); }

  void close(bool drained) noexcept override {
    comm_.get_deleter().has_drained = drained;
    comm_.reset();
  }

  [[nodiscard]] bool is_closing() const override {
    const std::future<void>& ended = comm_.get_deleter().ended;
    return ended.valid() && ended.wait_for(seconds::zero()) != std::future_status::ready;
  }

 private:
  /// Ends a communicator on another thread, because NCCL may wait for the other ranks for ever.
  struct closer {
    void operator()(ncclComm_t comm) {
      const auto end = [comm, is_orderly = has_drained] {
        // Finalizing sends the data that is still in NCCL's buffers, which other ranks may need.
        ncclResult_t result = is_orderly ? ncclCommFinalize(comm) : ncclInvalidUsage;
        for (; result == ncclInProgress; result = state_of(comm)) {
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        (result == ncclSuccess ? ncclCommDestroy : ncclCommAbort)(comm);
      };
      ended = release_in_background(device, end, std::chrono::seconds(1));
    }

    int device;
    bool has_drained;
    std::future<void> ended{};
  };

  static std::string version_text(int version) {
    return concat({version / 10000, ".", version / 100 % 100, ".", version % 100});
  }

  /// The library that is loaded need not be the one that the program was compiled with. All ranks
  /// throw together.
  void compare_versions() const {
    int own = 0;
    ncclGetVersion(&own);
    const std::vector<int> versions = group().ops().gather(own);
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      if (versions[rank] < oldest_nccl_version) {
        raise<backend_error>({"rank ", rank, " has NCCL ", version_text(versions[rank]),
                              ", but hvcore needs ", version_text(oldest_nccl_version),
                              " or later"});
      }
      if (versions[rank] != versions[0]) {
        raise<backend_error>({"the ranks need the same NCCL, but rank 0 has ",
                              version_text(versions[0]), " and rank ", rank, " has ",
                              version_text(versions[rank])});
      }
    }
  }

  /// Returns `call()`, made under the process-wide mutex. Two threads must not call NCCL at once
  /// for the same GPU, even on different communicators.
  template <class Call>
  static ncclResult_t locked(Call call) {
    const std::lock_guard lock(nccl_mutex);
    return call();
  }

  static bool is_error(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
  }

  void check_nccl(ncclResult_t result, std::string_view attempt) const {
    if (is_error(result)) {
      raise<backend_error>({"NCCL cannot ", attempt, ": ", ncclGetErrorString(result), ". ",
                            ncclGetLastError(comm_.get())});
    }
  }

  static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t found = ncclSuccess;
    const ncclResult_t query = ncclCommGetAsyncError(comm, &found);
    return query != ncclSuccess ? query : found;
  }

  /// Waits until a non-blocking call has completed, and throws if it failed. Until then, its work
  /// may not be in the stream yet.
  void settle(ncclResult_t result, std::string_view attempt) {
    if (result == ncclInProgress) {
      const auto has_ended = [&] { return (result = state_of(comm_.get())) != ncclInProgress; };
      // NCCL makes the call on a new thread, which may need this thread's core.
      if (!spin_until({.budget = std::chrono::milliseconds(1), .yields = true}, has_ended)) {
        group().await(has_ended);
      }
    }
    if (is_error(result) && result != ncclInvalidUsage) {
      // A lost rank also breaks NCCL's connections, and makes the better error message. So the
      // failure detector gets a moment to notice it.
      spin_until({.budget = std::chrono::milliseconds(250), .yields = true},
                 [&] { return !group().try_check_peers(); });
      group().check_peers();
    }
    check_nccl(result, attempt);
  }

  /// Runs `calls(stream)` as one NCCL group, and waits until its work is in the stream.
  template <class Calls>
  void enqueue(std::string_view attempt, Calls calls) {
    cudaStream_t on = flushed_stream();
    const ncclResult_t result = locked([&] {
      check_nccl(ncclGroupStart(), attempt);
      try {
        calls(on);
      } catch (...) {
        ncclGroupEnd();
        throw;
      }
      return ncclGroupEnd();
    });
    settle(result, attempt);
  }

  std::unique_ptr<std::remove_pointer_t<ncclComm_t>, closer> comm_{nullptr,
                                                                   {context().device, false}};
};

}  // namespace HVCORE_CUDA_NAMESPACE
