// Defines what <hvcore/backends/shm.hpp> declares.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/backends/shm.hpp>
#include <hvcore/detail/backends/shm/movement.hpp>
#include <hvcore/detail/backends/shm/session.hpp>
#include <hvcore/detail/bootstrap/shm_group_setup.hpp>

namespace hvcore {

HVCORE_OUT_OF_LINE shm_backend::shm_backend() : shm_backend(detail::group_from_environment()) {}

HVCORE_OUT_OF_LINE shm_backend::shm_backend(shm_group group)
    : shm_backend(std::move(group), detail::shm::mapping_pool::create()) {}

HVCORE_OUT_OF_LINE shm_backend::shm_backend(shm_group group,
                                            std::shared_ptr<detail::shm::mapping_pool> pool,
                                            detail::spare_rank_source* spares)
    : session_(new detail::shm::session(std::move(group), std::move(pool), spares)) {}

HVCORE_INLINE shm_backend::shm_backend(shm_backend&& other) noexcept = default;
HVCORE_INLINE shm_backend& shm_backend::operator=(shm_backend&& other) noexcept = default;
HVCORE_INLINE shm_backend::~shm_backend() = default;

HVCORE_INLINE void shm_backend::rendezvous(const watchdog& watch,
                                           detail::function_ref<void()> check_health) {
  session_->attach(watch, check_health);
}

HVCORE_INLINE backend_properties shm_backend::connect(const backend_context& context) {
  return session_->connect(context);
}

HVCORE_INLINE void shm_backend::start_exchange(const_bytes message) {
  session_->control().start(message);
}

HVCORE_INLINE exchange_result shm_backend::poll_exchange() {
  return session_->control().poll();
}

HVCORE_INLINE bool shm_backend::exchange_requested() const {
  return session_->control().is_requested();
}

HVCORE_INLINE void shm_backend::idle(seconds limit) {
  session_->control().idle(limit);
}

HVCORE_INLINE void shm_backend::interrupt() {
  session_->control().interrupt();
}

HVCORE_INLINE std::vector<int> shm_backend::absent_ranks() const {
  return session_->control().absent();
}

HVCORE_INLINE void shm_backend::check_peers() {
  session_->detector().check_none_failed();
}

HVCORE_INLINE message_channel* shm_backend::messages() {
  return &session_->messages();
}

HVCORE_INLINE std::vector<int> probe_liveness(shm_backend& backend) {
  return backend.session_->detector().dead_ranks();
}

HVCORE_INLINE void shm_backend::set_chunk_size(std::size_t size) {
  session_->transfers().set_chunk_size(size);
}

HVCORE_INLINE void shm_backend::broadcast(mutable_bytes data, int root) {
  detail::shm::broadcast(session_->transfers(), data, root);
}

[[gnu::noinline]] HVCORE_INLINE void shm_backend::alltoall(std::span<const const_bytes> sends,
                                                           std::span<const mutable_bytes> receives,
                                                           std::size_t largest) {
  detail::shm::alltoall(session_->transfers(), sends, receives, largest);
}

HVCORE_INLINE void shm_backend::allreduce(const reduction& how, std::span<const segment> segments) {
  session_->reductions().allreduce(how, segments);
}

HVCORE_INLINE void shm_backend::reducescatter(const reduction& how,
                                              std::span<const const_bytes> shards,
                                              std::byte* output) {
  session_->reductions().reducescatter(how, shards, output);
}

HVCORE_INLINE shared_block shm_backend::allocate(std::size_t size) {
  session_->check_descriptors(session_->group());
  return session_->allocate(size);
}

HVCORE_INLINE shm_backend shm_backend::split(std::span<const int> members) {
  shm_backend subgroup(session_->plan_subgroup(members), session_->pool());
  session_->check_descriptors(subgroup.session_->group());
  if (!members.empty()) {
    subgroup.rendezvous(session_->watch(), [this] { session_->detector().check_all_present(); });
  }
  return subgroup;
}

HVCORE_INLINE void publish_failure(shm_backend& backend, const failure& cause) {
  backend.session_->detector().announce_departure(&cause);
}

HVCORE_INLINE void shm_backend::leave(const failure* cause) {
  session_->control().withdraw();
  session_->detector().announce_departure(cause);
}

HVCORE_INLINE vote_result shm_backend::agree(bool vote, const shrink_options& /*options*/,
                                             const watchdog& watch) {
  return session_->agree(vote, watch);
}

HVCORE_INLINE shm_backend shm_backend::regroup(const watchdog& watch) {
  const std::optional<detail::admission_plan> plan = session_->take_plan();
  shm_backend next(plan ? shm_group{plan->rank, plan->size, plan->job} : session_->plan_regroup(),
                   session_->pool(), session_->spares());
  next.rendezvous(watch, [&] {
    session_->check_regroup();
    if (plan) {
      plan->check_health();
    }
  });
  return next;
}

HVCORE_INLINE detail::resizable_group* shm_backend::resizable() {
  return session_->spares() == nullptr ? session_.get() : nullptr;
}

HVCORE_INLINE std::vector<int> detail::launcher_indices<shm_backend>::of(
    const shm_backend& backend) {
  return backend.session_->launcher_indices();
}

// The instantiation is in the same translation unit as the definitions, which it can thus inline.
#if defined(HVCORE_SEPARATE_COMPILATION)
template class detail::transport_for<shm_backend>;
#endif

}  // namespace hvcore
