// Defines the member functions of network_backend.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/detail/backends/hierarchical/flat_ops.hpp>
#include <hvcore/detail/backends/network/channel.hpp>
#include <hvcore/detail/backends/network/network_backend.hpp>
#include <hvcore/detail/backends/network/session.hpp>
#include <hvcore/detail/backends/network/setup.hpp>
#include <hvcore/detail/bootstrap/network_group_setup.hpp>

// NOLINTBEGIN(misc-definitions-in-headers): in separate compilation, one file includes this header.
namespace hvcore::detail {

HVCORE_OUT_OF_LINE network_backend::network_backend(const network::data_plane_kind& kind)
    : kind_(&kind), group_(bootstrap::network_group_from_environment(root_)) {
  bootstrap::check(group_, root_, kind.name);
}

HVCORE_OUT_OF_LINE network_backend::network_backend(const network::data_plane_kind& kind,
                                                    network_group group)
    : kind_(&kind), group_(std::move(group)) {
  bootstrap::check(group_, root_, kind.name);
}

HVCORE_INLINE network_backend::network_backend(std::unique_ptr<session> formed,
                                               const network::data_plane_kind& kind)
    : kind_(&kind), session_(std::move(formed)) {}

HVCORE_INLINE network_backend::network_backend(network_backend&& other) noexcept = default;
HVCORE_INLINE network_backend& network_backend::operator=(network_backend&& other) noexcept =
    default;
HVCORE_INLINE network_backend::~network_backend() = default;

[[gnu::cold]] HVCORE_INLINE backend_properties
network_backend::connect(const backend_context& context) {
  if (!session_) {
    session_ = std::make_unique<session>(network::meet(group_, root_, context.watch, [] {}));
  }
  backend_properties properties =
      session_->use([&](session& own) { return network::open_session(own, *kind_, context); });
  channel_ = std::make_unique<network::channel>(*session_);
  const std::size_t given = context.settings.chunk_size;
  // A transfer must be long enough for a ring, however many ranks there are.
  const std::size_t for_ring = least_ring_message * static_cast<std::size_t>(properties.place.size);
  properties.chunk_size = given != 0 ? given : std::max(std::size_t{16} << 20, for_ring);
  properties.transfer_size = properties.chunk_size;
  properties.pack_size = std::size_t{1} << 20;
  properties.inline_size = control::eager_limit_between_hosts(properties.place.size);
  properties.message_size = kind_->message_size;
  return properties;
}

HVCORE_INLINE void network_backend::start_exchange(const_bytes message) {
  session_->use([&](session& own) { own.exchange.start(message); });
}

HVCORE_INLINE exchange_result network_backend::poll_exchange() {
  return session_->use([](session& own) { return own.exchange.poll(); });
}

HVCORE_INLINE bool network_backend::exchange_requested() {
  return session_->use([](session& own) { return own.channel.has_incoming(); });
}

HVCORE_INLINE void network_backend::idle(seconds limit) {
  session_->use([&](session& own) { own.idle(limit); });
}

// This must not take the session's lock, which the thread in idle() holds.
HVCORE_INLINE void network_backend::interrupt() {
  session_->oob->wake();
}

HVCORE_INLINE std::vector<int> network_backend::absent_ranks() {
  return session_->use([](session& own) { return own.channel.absent_ranks(); });
}

HVCORE_INLINE void network_backend::alltoall(std::span<const const_bytes> sends,
                                             std::span<const mutable_bytes> receives,
                                             std::size_t /*largest*/) {
  start_alltoall(sends, receives);
  finish_alltoall();
}

HVCORE_INLINE void network_backend::leave(const failure* cause) {
  session_->use([&](session& own) { own.leave(cause); });
}

HVCORE_INLINE void network_backend::start_alltoall(std::span<const const_bytes> sends,
                                                   std::span<const mutable_bytes> receives) {
  session_->use([&](session& own) { own.start_alltoall(sends, receives); });
}

HVCORE_INLINE void network_backend::finish_alltoall() {
  session_->use([](session& own) { own.finish_alltoall(); });
}

// This does nothing while another thread is using the session, since that thread will notice a
// failure itself.
HVCORE_INLINE void network_backend::check_peers() {
  if (const std::unique_lock lock(session_->mutex, std::try_to_lock); lock) {
    session_->check_peers();
  }
}

HVCORE_INLINE void network_backend::delegate_exchanges(std::span<const int> delegates) {
  session_->use([&](session& own) {
    own.exchange.delegate_to(delegates);
    own.connect_partners();
  });
}

// This takes no lock, because check_peers() does not touch what it changes.
HVCORE_INLINE void network_backend::speak_for(int rank) {
  session_->exchange.speak_for(rank);
}

HVCORE_INLINE void network_backend::end_exchange() {
  session_->use([](session& own) { own.exchange.end(); });
}

HVCORE_INLINE message_channel* network_backend::messages() {
  return channel_.get();
}

[[gnu::cold]] HVCORE_INLINE network_backend network_backend::split(std::span<const int> members) {
  return network_backend(
      session_->use([&](session& own) { return network::split_session(own, *kind_, members); }),
      *kind_);
}

HVCORE_INLINE vote_result network_backend::agree(bool vote, const shrink_options& options,
                                                 const watchdog& watch) {
  return session_->use([&](session& own) { return own.consensus.decide(vote, options, watch); });
}

HVCORE_INLINE network_backend network_backend::regroup(const watchdog& watch) {
  auto oob = session_->use([&](session& own) {
    const std::optional<admission_plan> plan = own.take_plan();
    return plan ? network::meet_newcomers(own, *plan, group_.interface, watch)
                : own.consensus.reconnect(watch);
  });
  return network_backend(std::make_unique<session>(std::move(oob)), *kind_);
}

HVCORE_INLINE resizable_group* network_backend::resizable() {
  return session_.get();
}

HVCORE_INLINE std::unique_ptr<collective_ops> make_flat_ops(const network_backend& /*backend*/,
                                                            collective_ops& links,
                                                            const config& settings,
                                                            std::size_t message_size) {
  return std::make_unique<hierarchical::flat_ops>(links, settings, message_size);
}

}  // namespace hvcore::detail
// NOLINTEND(misc-definitions-in-headers)
