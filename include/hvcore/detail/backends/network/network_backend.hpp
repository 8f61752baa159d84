// The common part of gloo_backend, ucx_backend and oneccl_backend.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/bootstrap/network_group.hpp>
#include <hvcore/detail/bootstrap/root_location.hpp>
#include <hvcore/detail/recovery/resizable_group.hpp>

namespace hvcore::detail {

class collective_ops;

namespace network {

class channel;
struct data_plane_kind;
struct session;

}  // namespace network

/// A backend that does its bootstrap, negotiation, failure detection and recovery on hvcore's own
/// TCP connections, and leaves the bulk data to a library. <hvcore/backend.hpp> has the contracts
/// of its member functions.
class network_backend {
 public:
  network_backend(network_backend&& other) noexcept;
  network_backend& operator=(network_backend&& other) noexcept;
  ~network_backend();

  // The operations of `backend`.
  backend_properties connect(const backend_context& context);
  void start_exchange(const_bytes message);
  exchange_result poll_exchange();
  bool exchange_requested();
  void idle(seconds limit);
  void interrupt();
  std::vector<int> absent_ranks();
  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest);
  void leave(const failure* cause);

  // The operations of `overlapping_backend`.
  void start_alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives);
  void finish_alltoall();

  // The operations of `watchful_backend` and `delegating_backend`.
  void check_peers();
  void delegate_exchanges(std::span<const int> delegates);
  void speak_for(int rank);
  void end_exchange();

  // The operation of `messaging_backend`.
  message_channel* messages();

  // The operation of `resizable_backend`.
  resizable_group* resizable();

 protected:
  /// Uses the group that the environment describes. `kind` must outlive the backend.
  explicit network_backend(const network::data_plane_kind& kind);

  network_backend(const network::data_plane_kind& kind, network_group group);

  // A derived class makes the operations of `splitting_backend` and `shrinking_backend` of these.
  network_backend split(std::span<const int> members);
  vote_result agree(bool vote, const shrink_options& options, const watchdog& watch);
  network_backend regroup(const watchdog& watch);

 private:
  friend std::unique_ptr<collective_ops> make_flat_ops(const network_backend& backend,
                                                       collective_ops& links,
                                                       const config& settings,
                                                       std::size_t message_size);

  using session = network::session;

  /// Makes a backend that needs no rendezvous. If `formed` is null, it is a group of one.
  network_backend(std::unique_ptr<session> formed, const network::data_plane_kind& kind);

  const network::data_plane_kind* kind_;

  // These two are used only if connect() finds no session.
  bootstrap::root_location root_;
  network_group group_;

  std::unique_ptr<session> session_;           // Made by connect(), split() or regroup().
  std::unique_ptr<network::channel> channel_;  // Null until connect().
};

}  // namespace hvcore::detail
