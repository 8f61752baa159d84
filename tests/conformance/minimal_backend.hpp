#pragma once

#include <span>
#include <utility>
#include <vector>

#include <hvcore/backends/shm.hpp>

namespace conformance {

/// Shared memory with only the operations that every backend must have, and split(), which the
/// suite needs. All collectives then take the engine's generic paths.
class minimal_backend {
 public:
  minimal_backend() = default;
  explicit minimal_backend(hvcore::shm_backend full) : full_(std::move(full)) {}

  hvcore::backend_properties connect(const hvcore::backend_context& context) {
    return {.place = full_.connect(context).place, .crowded = true};
  }

  void start_exchange(hvcore::const_bytes message) { full_.start_exchange(message); }
  hvcore::exchange_result poll_exchange() { return full_.poll_exchange(); }
  bool exchange_requested() { return full_.exchange_requested(); }
  void idle(hvcore::seconds limit) { full_.idle(limit); }
  void interrupt() { full_.interrupt(); }
  std::vector<int> absent_ranks() { return full_.absent_ranks(); }
  void leave(const hvcore::failure* notice) { full_.leave(notice); }

  void alltoall(std::span<const hvcore::const_bytes> sends,
                std::span<const hvcore::mutable_bytes> receives, std::size_t largest) {
    full_.alltoall(sends, receives, largest);
  }

  minimal_backend split(std::span<const int> members) {
    return minimal_backend(full_.split(members));
  }

 private:
  hvcore::shm_backend full_;
};

static_assert(hvcore::backend<minimal_backend>);
static_assert(!hvcore::broadcasting_backend<minimal_backend>);
static_assert(!hvcore::segment_reducing_backend<minimal_backend>);

}  // namespace conformance
