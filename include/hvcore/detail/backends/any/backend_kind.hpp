// The public names with which any_backend describes its choice. <hvcore/backends/any.hpp> provides
// them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore {

/// The backends that any_backend can choose from. Those that start with `shm_and_` are hierarchies,
/// with shared memory within each host.
enum class backend_kind : std::uint8_t {
  shm,
  mpi,
  gloo,
  shm_and_mpi,
  shm_and_gloo,
  ucx,
  shm_and_ucx,
  oneccl
};

/// Returns the name by which HVCORE_BACKEND selects a backend.
constexpr std::string_view to_string(backend_kind kind) {
  switch (kind) {
    case backend_kind::shm:
      return "shm";
    case backend_kind::mpi:
      return "mpi";
    case backend_kind::gloo:
      return "gloo";
    case backend_kind::shm_and_mpi:
      return "shm+mpi";
    case backend_kind::shm_and_gloo:
      return "shm+gloo";
    case backend_kind::ucx:
      return "ucx";
    case backend_kind::shm_and_ucx:
      return "shm+ucx";
    case backend_kind::oneccl:
      return "oneccl";
  }
  return "unknown";
}

/// Which backend any_backend has chosen, and why.
struct backend_choice {
  backend_kind kind = backend_kind::shm;
  std::string reason{};  ///< A clause for people to read, such as "there is one rank".
};

}  // namespace hvcore
