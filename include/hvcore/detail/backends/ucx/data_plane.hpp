// Runs the alltoalls of ucx_backend as tagged sends and receives.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/detail/backends/network/data_plane.hpp>
#include <hvcore/detail/backends/ucx/copying_datatype.hpp>
#include <hvcore/detail/backends/ucx/packets.hpp>
#include <hvcore/detail/backends/ucx/worker.hpp>
#include <hvcore/detail/os/spin.hpp>

namespace hvcore::detail::ucx {

/// The thread that waits drives UCX. An endpoint is made at the first transfer that needs it, so a
/// ring needs only a ring's connections.
///
/// UCX does not fail a receive when its sender dies. The out-of-band connections notice that.
///
/// UCX 1.13 aborts the process if it resumes a partial zero-copy send on a TCP connection that has
/// been reset. A copied send is safe, but counts as complete while UCX may still hold its end. So
/// on TCP a transfer is split: all but its last byte is copied, and that byte is sent zero-copy.
/// UCX's rendezvous protocol is off then, because the last byte would overtake the rest.
class data_plane final : public network::data_plane {
 public:
  explicit data_plane(const network::connect_context& context)
      : oob_(context.oob),
        splits_(!compare_hosts(context)),
        worker_(context.oob.address(), !splits_),
        addresses_(context.allgather(worker_.address())),
        endpoints_(addresses_.size()) {
    if (!splits_) {
      packets_.emplace(worker_, oob_.rank(), oob_.size(),
                       [this](int rank) { return endpoint_to(rank); });
    }
  }

  data_plane(const data_plane&) = delete;
  data_plane& operator=(const data_plane&) = delete;

  /// Closing an endpoint by force fails its sends, and needs no answer from the other rank.
  ~data_plane() override {
    if (packets_) {
      packets_->release_requests([&](int rank, bool is_send, void* request) {
        pending_.push_back({started_, rank, is_send, request});
      });
    }
    for (const transfer& each : pending_) {
      if (!each.is_send) {
        ucp_request_cancel(worker_.get(), each.request);
      }
    }
    ucp_request_param_t by_force{};
    by_force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    by_force.flags = UCP_EP_CLOSE_FLAG_FORCE;
    for (ucp_ep_h endpoint : endpoints_) {
      if (void* const request =
              endpoint != nullptr ? ucp_ep_close_nbx(endpoint, &by_force) : nullptr;
          UCS_PTR_IS_PTR(request)) {
        ucp_request_free(request);
      }
    }
    // An eager receive that has begun to fill cannot be cancelled. Destroying the worker ends it.
    spin_until({.budget = std::chrono::milliseconds(10), .yields = true}, [&] {
      progress();
      return pending_.empty();
    });
    for (const transfer& each : pending_) {
      ucp_request_free(each.request);
    }
  }

  void start(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives) override {
    ++started_;
    if (pending_.empty()) {
      copied_.clear();
    }
    const auto self = static_cast<std::size_t>(oob_.rank());
    const std::size_t ranks = sends.size();
    pending_.reserve(pending_.size() + 4 * ranks);  // A request must never be lost to bad_alloc.
    // The receives are posted first, since UCX has to copy a message that arrives before its own.
    for (std::size_t distance = 1; distance < ranks; ++distance) {
      if (const std::size_t from = (self + ranks - distance) % ranks; !receives[from].empty()) {
        receive(static_cast<int>(from), receives[from]);
      }
    }
    for (std::size_t distance = 1; distance < ranks; ++distance) {
      if (const std::size_t to = (self + distance) % ranks; !sends[to].empty()) {
        send(static_cast<int>(to), sends[to]);
      }
    }
  }

  bool try_finish_oldest() override {
    if (!has_oldest_finished() && may_progress()) {
      progress();
    }
    const bool has_finished = has_oldest_finished();
    finished_ += has_finished ? 1 : 0;
    return has_finished;
  }

  [[nodiscard]] bool works_in_background() override { return false; }

  /// UCX lets a thread sleep only after a call of ucp_worker_progress() that had nothing to do.
  seconds prepare_to_sleep(std::vector<pollfd>& descriptors) override {
    descriptors.push_back({worker_.descriptor(), POLLIN, 0});
    if (!may_progress()) {
      return seconds::zero();
    }
    const bool is_armed =
        !progress() && !has_oldest_finished() && ucp_worker_arm(worker_.get()) == UCS_OK;
    return is_armed ? seconds::max() : seconds::zero();
  }

  [[nodiscard]] std::vector<int> awaited() override {
    return pending_.empty() ? std::vector<int>() : std::vector{pending_.front().rank};
  }

  [[nodiscard]] std::optional<network::connection_error> first_error() override { return error_; }

  /// On TCP, UCX would only add the copies that its faults call for.
  [[nodiscard]] network::packet_link* packets() override { return packets_ ? &*packets_ : nullptr; }

 private:
  struct transfer {
    std::uint64_t alltoall;
    int rank;
    bool is_send;
    void* request;
  };

  /// Returns whether every host has RDMA. Throws if the ranks have different segment sizes, because
  /// UCX aborts if it receives a longer segment than it expects.
  static bool compare_hosts(const network::connect_context& context) {
    const segment_sizes own;
    const std::vector<std::string> all =
        context.allgather(concat({has_rdma() ? "y" : "n", own.sent, " and ", own.received}));
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank].substr(1) != all[0].substr(1)) {
        raise<mismatch_error>(
            {"ranks disagree about UCX_TCP_TX_SEG_SIZE and UCX_TCP_RX_SEG_SIZE: ", "rank 0 has ",
             all[0].substr(1), " but rank ", rank, " has ", all[rank].substr(1)});
      }
    }
    return std::ranges::all_of(all, [](const std::string& each) { return each.starts_with('y'); });
  }

  [[nodiscard]] bool has_oldest_finished() const {
    return !error_ && (pending_.empty() || pending_.front().alltoall > finished_ + 1);
  }

  /// A tag holds the sender and the number of the alltoall. The two parts of a transfer share it,
  /// and UCX matches them in order.
  [[nodiscard]] ucp_tag_t tag_of(int sender) const {
    return started_ << 16 | static_cast<ucp_tag_t>(sender);
  }

  [[nodiscard]] std::size_t copied_size(const_bytes all) const {
    return splits_ ? all.size() - 1 : 0;
  }

  void receive(int rank, mutable_bytes bytes) {
    // A rendezvous ends only with its endpoint, and one that UCX makes itself cannot be closed.
    if (!splits_ && endpoint_to(rank) == nullptr) {
      return;
    }
    const ucp_request_param_t plain{};
    const std::size_t copied = copied_size(bytes);
    for (const mutable_bytes part : {bytes.first(copied), bytes.subspan(copied)}) {
      if (!part.empty()) {
        track(rank, false,
              ucp_tag_recv_nbx(worker_.get(), part.data(), part.size(), tag_of(rank), ~ucp_tag_t{0},
                               &plain));
      }
    }
  }

  void send(int rank, const_bytes bytes) {
    ucp_ep_h endpoint = endpoint_to(rank);
    if (endpoint == nullptr) {
      return;
    }
    const std::size_t copied = copied_size(bytes);
    if (copied != 0) {
      ucp_request_param_t by_copy{};
      by_copy.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
      by_copy.datatype = copying_.get();
      const const_bytes& element = copied_.emplace_back(bytes.first(copied));
      track(rank, true, ucp_tag_send_nbx(endpoint, &element, 1, tag_of(oob_.rank()), &by_copy));
    }
    const ucp_request_param_t plain{};
    const const_bytes rest = bytes.subspan(copied);
    track(rank, true,
          ucp_tag_send_nbx(endpoint, rest.data(), rest.size(), tag_of(oob_.rank()), &plain));
  }

  /// Takes the result of a non-blocking call, which is either a request or a final status.
  void track(int rank, bool is_send, ucs_status_ptr_t result) {
    if (UCS_PTR_IS_PTR(result)) {
      pending_.push_back({started_, rank, is_send, result});
    } else {
      note(rank, UCS_PTR_STATUS(result));
    }
  }

  void note(int rank, ucs_status_t status, std::string_view advice = {}) {
    if (status != UCS_OK && !error_) {
      error_ = {rank, concat({"UCX reports: ", ucs_status_string(status), advice})};
    }
  }

  /// Returns null after an error.
  ucp_ep_h endpoint_to(int rank) {
    ucp_ep_h& endpoint = endpoints_[static_cast<std::size_t>(rank)];
    if (endpoint == nullptr) {
      ucp_ep_params_t to{};
      to.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
      to.address =
          reinterpret_cast<const ucp_address_t*>(addresses_[static_cast<std::size_t>(rank)].data());
      to.err_mode = UCP_ERR_HANDLING_MODE_PEER;
      // An endpoint also fails when its rank leaves in good order. Only a failed send matters.
      to.err_handler.cb = [](void* /*argument*/, ucp_ep_h /*failed*/, ucs_status_t /*why*/) {};
      const ucs_status_t status = ucp_ep_create(worker_.get(), &to, &endpoint);
      note(rank, status, "; check UCX_TLS and UCX_NET_DEVICES");
      endpoint = status == UCS_OK ? endpoint : nullptr;
    }
    return endpoint;
  }

  /// UCX 1.13 can abort if it resumes a send, or completes a connection, to a rank that has gone.
  /// The caller's wait then reports that rank.
  bool may_progress() {
    if (std::ranges::none_of(pending_, &transfer::is_send)) {
      return true;
    }
    oob_.progress();
    const auto stranded = std::ranges::find_if(pending_, [&](const transfer& each) {
      return each.is_send && sends_end_locally_ && oob_.has_sent_close(each.rank);
    });
    if (stranded != pending_.end()) {
      note(stranded->rank, UCS_ERR_CONNECTION_RESET);
      return false;
    }
    return !oob_.has_lost_any();
  }

  /// Drives UCX once, removes the transfers that have ended, and returns whether UCX did anything.
  bool progress() {
    const bool has_worked = ucp_worker_progress(worker_.get()) != 0;
    std::erase_if(pending_, [&](const transfer& each) {
      const ucs_status_t status = ucp_request_check_status(each.request);
      if (status == UCS_INPROGRESS) {
        return false;
      }
      ucp_request_free(each.request);
      note(each.rank, status);
      return true;
    });
    return has_worked;
  }

  control::oob_connections& oob_;
  bool splits_;  // It is the same on all ranks.
  // With RDMA a send ends by an acknowledgement, which may be read after its receiver has left.
  bool sends_end_locally_ = !has_rdma();
  copying_datatype copying_;
  std::deque<const_bytes> copied_;  // The elements of that datatype, which must not move.
  std::optional<ucx::packets> packets_;
  worker worker_;
  std::vector<std::string> addresses_;  // These two are indexed by rank.
  std::vector<ucp_ep_h> endpoints_;
  std::vector<transfer> pending_;  // In the order of their starts.
  std::uint64_t started_ = 0;      // These two count alltoalls.
  std::uint64_t finished_ = 0;
  std::optional<network::connection_error> error_;
};

inline constexpr network::data_plane_kind kind{.name = "UCX",
                                               .connect = &network::connect_data_plane<data_plane>,
                                               .descriptors = 16,
                                               .descriptors_per_rank = 2};

}  // namespace hvcore::detail::ucx
