// What a seed stands for.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include <hvcore/backends/any/choice.hpp>

namespace faults {

inline constexpr int most_ranks = 5;

enum class phase : std::uint8_t { unborn, start_up, idle, negotiation, transfer, recovery, done };
enum class harm : std::uint8_t {
  kill,
  stop,
  cut,     ///< Of the link of the victim's host.
  freeze,  ///< A cut, with all that host's ranks stopped, as a paused virtual machine's are.
};

struct fault {
  harm does;
  int victim;
  phase during;
  std::chrono::microseconds delay;
};

struct plan {
  explicit plan(unsigned seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    using enum hvcore::backend_kind;
    backend = std::array{shm, gloo, shm_and_gloo}[below(3)];
    hosts.resize(3 + below(most_ranks - 2));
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
      faults.push_back({draw < 4 ? harm::kill : static_cast<harm>(draw - 3), victim, during,
                        std::chrono::microseconds(below(1 + (longest >> below(5))))});
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(hosts.size()); }

  [[nodiscard]] std::string describe() const {
    constexpr std::array harms{"kill", "stop", "cut off", "freeze"};
    constexpr std::array phases{"", "start-up", "idle", "negotiation", "transfer", "recovery"};
    std::string text = std::string(to_string(backend)) + " on hosts ";
    for (const int host : hosts) {
      text += std::to_string(host);
    }
    for (const fault& each : faults) {
      text += std::string("; ") + harms[static_cast<int>(each.does)] + " rank " +
              std::to_string(each.victim) + " in " + phases[static_cast<int>(each.during)];
    }
    return text;
  }

  hvcore::backend_kind backend;
  std::vector<int> hosts;  ///< By rank.
  bool background_thread;
  std::vector<fault> faults;
};

}  // namespace faults
