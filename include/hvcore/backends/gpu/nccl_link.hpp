#pragma once

#include <nccl.h>

#include <chrono>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <thread>

#include <hvcore/backends/gpu/device_link.hpp>

namespace hvcore::detail {

/// One for the process, even if its libraries hide their symbols.
[[gnu::visibility("default")]] inline std::mutex nccl_mutex;

}  // namespace hvcore::detail

namespace HVCORE_CUDA_NAMESPACE {

/// The NCCL type in which NCCL reduces `type` as hvcore promises. The engine does the rest with its
/// own kernels: NCCL has no 16-bit integers or bool, rounds half types at every step, and loses a
/// NaN in a minimum or maximum.
inline std::optional<ncclDataType_t> nccl_type(element_type type, reduce_op op) {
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
    default:
      return std::nullopt;
  }
}

inline ncclRedOp_t nccl_op(reduce_op op) {
  switch (op) {
    case reduce_op::min:
      return ncclMin;
    case reduce_op::max:
      return ncclMax;
    case reduce_op::product:
      return ncclProd;
    default:
      return ncclSum;
  }
}

/// The communicator is non-blocking, so that every wait can be watched and it can be aborted.
class nccl_link final : public device_link {
 public:
  template <class Host>
  static std::unique_ptr<nccl_link> connect(Host& /*host*/, const link_context& context) {
    return std::make_unique<nccl_link>(context);
  }

  explicit nccl_link(const link_context& context) : device_link(context) {
    ncclUniqueId id{};
    group().all_or_none<backend_error>([&] {
      if (self() == 0) {
        check_nccl(ncclGetUniqueId(&id), "start");
      }
    });
    group().link().broadcast({reinterpret_cast<std::byte*>(&id), sizeof(id)}, 0);
    ncclConfig_t options = NCCL_CONFIG_INITIALIZER;
    options.blocking = 0;
    ncclComm_t comm = nullptr;
    const ncclResult_t result = locked(
        [&] { return ncclCommInitRankConfig(&comm, place().size, id, place().rank, &options); });
    comm_.reset(comm);
    settle(result, "connect the ranks (it needs a GPU for each; cuda_ipc_backend can share one)");
  }

  [[nodiscard]] std::size_t transfer_size() const override {
    return group().chunk_size(device_link::transfer_size());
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
        return allgather_by_alltoall(input, output, offsets);  // NCCL's takes equal counts only.
      }
    }
    enqueue("queue an allgather", [&](cudaStream_t on) {
      check_nccl(ncclAllGather(input.data(), output, input.size(), ncclUint8, comm_.get(), on),
                 "gather");
    });
  }

  bool reduces_array(element_type type, reduce_op op) override {
    return nccl_type(type, op).has_value();
  }

  void reduce_array(const std::byte* input, std::byte* output, std::size_t count, element_type type,
                    reduce_op op, int root) override {
    const ncclDataType_t native = nccl_type(type, op).value_or(ncclUint8);
    enqueue("queue a reduction", [&](cudaStream_t on) {
      check_nccl(root == all_ranks
                     ? ncclAllReduce(input, output, count, native, nccl_op(op), comm_.get(), on)
                     : ncclReduce(input, output, count, native, nccl_op(op), root, comm_.get(), on),
                 "reduce");
    });
  }

  void check_health() override { settle(state_of(comm_.get()), "finish a collective"); }

  /// An aborted kernel stops waiting and sends on whatever it has.
  [[nodiscard]] bool spreads_cancellation() const override { return true; }

  void close(bool drained) noexcept override {
    comm_.get_deleter().has_drained = drained;
    comm_.reset();
  }

 private:
  struct closer {
    void operator()(ncclComm_t comm) const {
      const auto end = [comm, is_orderly = has_drained] {
        // Finalizing sends what is still in NCCL's buffers.
        ncclResult_t result = is_orderly ? ncclCommFinalize(comm) : ncclInvalidUsage;
        for (; result == ncclInProgress; result = state_of(comm)) {
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
        (result == ncclSuccess ? ncclCommDestroy : ncclCommAbort)(comm);
      };
      release_aside(device, end, std::chrono::seconds(1));
    }

    int device;
    bool has_drained;
  };

  /// Two threads may not call NCCL at once for one GPU, even on different communicators.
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

  /// Until a call is no longer in progress, its work may not be in the stream.
  void settle(ncclResult_t result, std::string_view attempt) {
    if (result == ncclInProgress) {
      group().await([&] { return (result = state_of(comm_.get())) != ncclInProgress; });
    }
    if (is_error(result) && result != ncclInvalidUsage) {
      // A lost rank breaks NCCL's connections too, and is the better explanation.
      spin_until({.budget = std::chrono::milliseconds(250), .yields = true},
                 [&] { return group().has_lost_a_peer(); });
      group().check_peers();
    }
    check_nccl(result, attempt);
  }

  /// Makes `calls(stream)` as one group.
  template <class Calls>
  void enqueue(std::string_view attempt, Calls calls) {
    cudaStream_t on = stream();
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
