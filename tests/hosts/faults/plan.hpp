// Derives a fault-injection trial from a seed: the backend, the hosts of the ranks, and the faults.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include <hvcore/detail/backends/any/choice.hpp>

namespace faults {

inline constexpr int max_ranks = 5;

enum class phase : std::uint8_t {
  not_started,
  start_up,
  idle,
  negotiation,
  transfer,
  recovery,
  done
};
enum class fault_kind : std::uint8_t {
  kill,
  stop,
  cut,     ///< The victim's host is cut off from the network.
  freeze,  ///< The host is cut off and all its ranks are stopped, as in a paused virtual machine.
};

/// A fault is injected `delay` after its victim has been seen in the phase `during`.
struct fault {
  fault_kind kind;
  int victim;
  phase during;
  std::chrono::microseconds delay;

  /// If this is not 0, the fault comes instead just before the victim sends its message with this
  /// number, counted from 1 at the start of its recovery, of its first resize, or of a newcomer.
  int at_message = 0;
};

struct plan {
  explicit plan(unsigned seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    using enum hvcore::backend_kind;
    constexpr std::array backends{shm, gloo, shm_and_gloo, ucx, shm_and_ucx};
    backend = backends[seed % backends.size()];
    hosts.resize(3 + below(max_ranks - 2));
    if (backend != shm) {
      std::ranges::generate(hosts.begin() + 1, hosts.end(), [&] { return below(3); });
      hosts[1 + below(size() - 1)] = 1;
    }
    background_thread = below(2) == 0;
    const int first_victim = below(size());
    const int count = 1 + below(2);
    for (int index = 0; index < count; ++index) {
      const int draw = below(backend == shm || index > 0 ? 5 : 7);
      const int victim = (first_victim + index * (1 + below(size() - 1))) % size();
      const phase during = index == 0 ? static_cast<phase>(1 + below(4)) : phase::recovery;
      const int longest = during == phase::start_up || during == phase::recovery ? 8000 : 600;
      faults.push_back({draw < 4 ? fault_kind::kill : static_cast<fault_kind>(draw - 3), victim,
                        during, std::chrono::microseconds(below(1 + (longest >> below(5))))});
    }
  }

  /// Makes a trial on four ranks, in which rank 3 dies and `aimed` then hits the recovery.
  plan(hvcore::backend_kind on, const fault& aimed)
      : backend(on),
        hosts{0, 1, 2, 2},
        background_thread(false),
        faults{{fault_kind::kill, 3, phase::idle, {}}, aimed} {}

  [[nodiscard]] const fault* aimed_at(int rank) const {
    const bool is_aimed = !faults.empty() && faults.back().at_message != 0;
    return is_aimed && faults.back().victim == rank ? &faults.back() : nullptr;
  }

  [[nodiscard]] int size() const { return static_cast<int>(hosts.size()); }

  [[nodiscard]] std::string describe() const {
    constexpr std::array kinds{"kill", "stop", "cut off", "freeze"};
    constexpr std::array phases{"", "start-up", "idle", "negotiation", "transfer", "recovery"};
    std::string text = std::string(to_string(backend)) + " on hosts ";
    for (const int host : hosts) {
      text += std::to_string(host);
    }
    for (const fault& each : faults) {
      text += std::string("; ") + kinds[static_cast<int>(each.kind)] + " rank " +
              std::to_string(each.victim);
      text += first_ranks == 0 ? std::string(" in ") + phases[static_cast<int>(each.during)] : "";
      text += each.at_message != 0 ? " at message " + std::to_string(each.at_message) : "";
    }
    return text;
  }

  hvcore::backend_kind backend;
  std::vector<int> hosts;  ///< This gives the host of each rank.
  bool background_thread;
  std::vector<fault> faults;
  int first_ranks = 0;  ///< If the job can grow, the ranks from this number on are newcomers.
};

}  // namespace faults
