// Opens the timeline's file on all ranks, and aligns their clocks.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>

#include <hvcore/detail/engine/collectives/context.hpp>
#include <hvcore/detail/engine/diagnostics/trace_file.hpp>
#include <hvcore/detail/os/process.hpp>
#include <hvcore/detail/transport/all_or_none.hpp>

namespace hvcore::detail {

/// Returns rank 0's `value` on every rank.
[[gnu::cold]] inline std::int64_t from_rank_zero(transfer_context& context, std::int64_t value) {
  context.host.ops->broadcast({reinterpret_cast<std::byte*>(&value), sizeof(value)}, 0);
  return value;
}

inline std::int64_t nanoseconds_now() {
  return std::chrono::nanoseconds(clock::now().time_since_epoch()).count();
}

/// Returns how far this host's clock is ahead of rank 0's. Ranks leave an allgather at the same
/// time, to within the network's latency. The median of three tries ignores one in which a rank was
/// late.
[[gnu::cold]] inline std::int64_t clock_lead(transfer_context& context) {
  if (context.properties.place.local_size == context.properties.place.size) {
    return 0;
  }
  const auto measure = [&] {
    const std::int64_t filler = 0;
    context.allgather_evenly(bytes_of(filler), context.host_work.reserve(
                                                   scratch::spare, context.ranks * sizeof(filler)));
    const std::int64_t now = nanoseconds_now();
    return now - from_rank_zero(context, now);
  };
  const std::int64_t a = measure();
  const std::int64_t b = measure();
  const std::int64_t c = measure();
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

/// All ranks call this together. It throws resource_error on all if any cannot open the file.
[[gnu::cold]] inline void start_trace(transfer_context& context, trace_file& file,
                                      const std::string& path) {
  const std::int64_t token = from_rank_zero(context, static_cast<std::int64_t>(random_token()));
  const std::int64_t origin = from_rank_zero(context, nanoseconds_now());
  const std::int64_t lead = clock_lead(context);
  try {
    all_or_none<resource_error>(*context.host.ops, [&] {
      file.open(path, static_cast<std::uint64_t>(token), origin + lead);
    });
  } catch (...) {
    file.close();
    throw;
  }
}

}  // namespace hvcore::detail
