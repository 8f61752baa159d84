// Which backend suits a launch. Every rank has to come to the same answer from its own variables.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <hvcore/backends/launch.hpp>

namespace hvcore {

enum class backend_kind : std::uint8_t { shm, mpi, gloo, shm_and_mpi, shm_and_gloo };

/// As HVCORE_BACKEND takes it.
constexpr std::string_view to_string(backend_kind kind) {
  constexpr std::array<std::string_view, 5> names{"shm", "mpi", "gloo", "shm+mpi", "shm+gloo"};
  const auto index = static_cast<std::size_t>(kind);
  return index < names.size() ? names[index] : "unknown";
}

struct backend_choice {
  backend_kind kind = backend_kind::shm;
  std::string reason{};
};

namespace detail {

class backend_chooser {
 public:
  explicit backend_chooser(std::span<const backend_kind> built) : built_(built) {}

  [[nodiscard]] backend_choice insist_on(backend_kind kind, std::string_view reason) const {
    if (!has(kind)) {
      text names;
      for (const backend_kind each : built_) {
        names.append({names.empty() ? "" : ", ", to_string(each)});
      }
      const bool needs_mpi = kind == backend_kind::mpi || kind == backend_kind::shm_and_mpi;
      raise<usage_error>({reason, ", which calls for the backend ", to_string(kind),
                          ", but the program was built with only ", names,
                          "; link it with hvcore::", needs_mpi ? "mpi" : "gloo"});
    }
    return {kind, std::string(reason)};
  }

  [[nodiscard]] backend_choice from_environment() const {
    const variable wanted("HVCORE_BACKEND");
    const double index = wanted.as_choice({{"  auto ", -1},
                                           {" shm ", 0},
                                           {" mpi ", 1},
                                           {" gloo ", 2},
                                           {" shm+mpi mpi+shm ", 3},
                                           {" shm+gloo gloo+shm ", 4}},
                                          "auto, shm, mpi, gloo, shm+mpi or shm+gloo");
    if (index >= 0) {
      return insist_on(static_cast<backend_kind>(static_cast<int>(index)),
                       concat({"HVCORE_BACKEND is ", wanted.value()}));
    }
    return for_launch(launch_from_environment());
  }

 private:
  [[nodiscard]] bool has(backend_kind kind) const {
    return std::ranges::find(built_, kind) != built_.end();
  }

  [[nodiscard]] backend_choice for_launch(const launch& found) const {
    if (found.size == 1) {
      return {backend_kind::shm, "there is one rank"};
    }
    const variable place = variable("HVCORE_ADDRESS").or_else("HVCORE_RENDEZVOUS_DIR");
    if (found.hosts_variable != nullptr) {
      const text evidence = concat({" (", found.size, " ranks; ", found.hosts_variable, " is ",
                                    variable(found.hosts_variable).as_count(1), ")"});
      if (!found.spans_hosts) {
        return {backend_kind::shm, concat({"all ranks are on one host", evidence}).str()};
      }
      return insist_on(between_hosts(found, place.is_set()),
                       concat({"the ranks are on several hosts", evidence}));
    }
    if (place.is_set()) {
      return insist_on(backend_kind::shm_and_gloo, concat({place.name(), " is set"}));
    }
    const backend_kind wider = between_hosts(found, false);
    const bool can_meet = wider == backend_kind::shm_and_mpi || variable("MASTER_ADDR").is_set();
    if (found.by != launcher::hvcore && has(wider) && can_meet) {
      return {wider, "the launcher does not say how many hosts there are"};
    }
    return {backend_kind::shm, "nothing tells of another host"};
  }

  [[nodiscard]] backend_kind between_hosts(const launch& found, bool has_meeting_place) const {
    const bool is_mpi_launch = found.by == launcher::open_mpi || found.by == launcher::hydra ||
                               (found.by == launcher::slurm && variable("PMIX_RANK").is_set());
    const bool asks_for_gloo =
        variable("HOROVOD_CONTROLLER").as_choice({{"  mpi ", 0}, {" gloo ", 1}}, "mpi or gloo") !=
        0;
    const bool prefers_gloo = has_meeting_place || asks_for_gloo || !has(backend_kind::shm_and_mpi);
    return !is_mpi_launch || (prefers_gloo && has(backend_kind::shm_and_gloo))
               ? backend_kind::shm_and_gloo
               : backend_kind::shm_and_mpi;
  }

  std::span<const backend_kind> built_;
};

}  // namespace detail
}  // namespace hvcore
