#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <string>

#include <hvcore/engine/collectives/records.hpp>
#include <hvcore/engine/timeline/trace_file.hpp>
#include <hvcore/platform/process.hpp>

namespace hvcore::detail {

/// Rank 0's `value`, on every rank.
[[gnu::cold]] inline std::int64_t from_rank_zero(transfer_context& context, std::int64_t value) {
  context.link.broadcast(std::as_writable_bytes(std::span(&value, 1)), 0);
  return value;
}

inline std::int64_t nanoseconds_now() {
  return std::chrono::nanoseconds(clock::now().time_since_epoch()).count();
}

/// How far this host's clock is ahead of rank 0's. Ranks leave an allgather together, to within
/// the network's latency; the median of a few tries ignores those in which one was held up.
[[gnu::cold]] inline std::int64_t clock_lead(transfer_context& context) {
  if (context.properties.place.local_size == context.properties.place.size) {
    return 0;
  }
  std::array<std::int64_t, 9> leads{};
  for (std::int64_t& lead : leads) {
    context.allgather_evenly(bytes_of(lead), context.spare.reserve(context.ranks * sizeof(lead)));
    const std::int64_t now = nanoseconds_now();
    lead = now - from_rank_zero(context, now);
  }
  const auto is_median = [&](std::int64_t lead) {
    const auto below = std::count_if(leads.begin(), leads.end(), [&](auto x) { return x < lead; });
    const auto above = std::count_if(leads.begin(), leads.end(), [&](auto x) { return x > lead; });
    return std::max(below, above) <= std::ssize(leads) / 2;
  };
  return *std::find_if(leads.begin(), leads.end(), is_median);
}

/// Collective.
[[gnu::cold]] inline void start_trace(transfer_context& context, trace_file& file,
                                      const std::string& path) {
  const std::int64_t token = from_rank_zero(context, static_cast<std::int64_t>(random_token()));
  const std::int64_t origin = from_rank_zero(context, nanoseconds_now());
  const std::int64_t lead = clock_lead(context);
  try {
    succeed_or_fail_together(
        context, [&] { file.open(path, static_cast<std::uint64_t>(token), origin + lead); });
  } catch (...) {
    file.close();
    throw;
  }
}

}  // namespace hvcore::detail
