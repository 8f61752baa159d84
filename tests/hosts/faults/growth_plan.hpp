// Derives from a seed a trial in which newcomers arrive, ranks leave, and one fault hits meanwhile.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "hosts/faults/plan.hpp"

namespace faults {

enum class event_kind : std::uint8_t { arrival, departure, fault };

/// Something that happens to `process`, `delay` after the previous event.
struct event {
  event_kind kind;
  int process;
  std::chrono::microseconds delay;
};

struct growth_plan {
  explicit growth_plan(unsigned seed) : job(seed) {
    std::mt19937 random(~seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    job.first_ranks = 1 + below(job.size() - 1);
    job.faults.clear();
    for (int process = 0; process < job.size(); ++process) {
      if (process >= job.first_ranks) {
        events.push_back({event_kind::arrival, process, {}});
      }
      if (below(4) == 0) {
        events.push_back({event_kind::departure, process, {}});
      }
    }
    if (below(8) != 0) {
      // Two faults in three hit a newcomer, and two in three come just before one of its messages.
      const int victim = below(3) == 0 ? below(job.first_ranks)
                                       : job.first_ranks + below(job.size() - job.first_ranks);
      const auto kind =
          static_cast<fault_kind>(below(job.backend == hvcore::backend_kind::shm ? 2 : 4));
      const bool is_aimed = job.backend != hvcore::backend_kind::shm && below(3) != 0;
      job.faults.push_back({kind, victim, phase::recovery, {}, is_aimed ? 1 + below(45) : 0});
      if (!is_aimed) {
        events.push_back({event_kind::fault, victim, {}});
      }
    }
    // Departures come at any point. A fault comes after its victim has been started.
    for (std::size_t index = 0; index < events.size(); ++index) {
      if (events[index].kind == event_kind::departure) {
        std::rotate(events.begin() + below(static_cast<int>(index) + 1), events.begin() + index,
                    events.begin() + index + 1);
      }
    }
    for (event& each : events) {
      each.delay = std::chrono::microseconds(below(1 + (200'000 >> below(4))));
    }
  }

  /// Makes a trial in which ranks 0 and 1 admit rank 2, and `aimed` hits that admission.
  growth_plan(hvcore::backend_kind on, const fault& aimed)
      : job(on, aimed), events{{event_kind::arrival, 2, {}}} {
    job.hosts = {0, 1, 2};
    job.faults = {aimed};
    job.first_ranks = 2;
  }

  [[nodiscard]] const fault* only_fault() const {
    return job.faults.empty() ? nullptr : &job.faults.front();
  }

  [[nodiscard]] std::string describe() const {
    constexpr std::array kinds{"start ", "dismiss ", "hit "};
    std::string text = job.describe() + "; " + std::to_string(job.first_ranks) + " at first";
    for (const event& each : events) {
      text += std::string(", ") + kinds[static_cast<int>(each.kind)] + std::to_string(each.process);
    }
    return text;
  }

  plan job;
  std::vector<event> events;
};

}  // namespace faults
