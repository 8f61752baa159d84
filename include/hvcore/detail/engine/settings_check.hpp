// The comparison of settings and protocol versions that the ranks make when they connect.
#pragma once

#include <chrono>
#include <cstddef>
#include <string_view>
#include <vector>

#include <hvcore/config.hpp>
#include <hvcore/detail/bootstrap/growth_environment.hpp>
#include <hvcore/detail/negotiation/digest.hpp>
#include <hvcore/detail/negotiation/mismatch.hpp>
#include <hvcore/detail/negotiation/negotiator.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/settings/setting.hpp>
#include <hvcore/detail/transport/transport.hpp>
#include <hvcore/version.hpp>

namespace hvcore::detail {

/// Describes, in the form of a call, everything that must be equal on all ranks.
[[gnu::cold]] inline descriptor agreed_settings(const config& settings) {
  descriptor call;
  call.header.kind = collective::connect;
  write_property(call.details, "hvcore's protocol version", concat({protocol_version}));
  write_property(call.details, "HVCORE_GROWTH", name_of(growth_from_environment()));
  for_each_setting([&](const setting& row, const auto& format) {
    if (row.must_agree) {
      write_property(call.details, row.label(), format.show(settings.*format.field));
    }
  });
  return call;
}

/// Throws mismatch_error on all ranks unless their settings agree. It uses only the control
/// exchange, because the transfers already depend on those settings.
[[gnu::cold]] inline void compare_settings(transport& peers, const topology& place,
                                           const config& settings, const watchdog& watch) {
  negotiator ranks(place.rank, place.size, 0);
  const auto run_round = [&](std::string_view text) -> const round_outcome& {
    peers.start_exchange(ranks.compose(0, {.is_made = !text.empty(), .before = bytes_in(text)}));
    exchange_result result;
    const auto is_done = [&] {
      result = result.messages.empty() ? peers.poll_exchange() : result;
      return !result.messages.empty();
    };
    // A backend may need a moment to find the absent ranks.
    const auto find_absent = [&] {
      const clock::time_point deadline = clock::now() + std::chrono::seconds(1);
      std::vector<int> absent = peers.absent_ranks();
      while (absent.empty() && !is_done() && clock::now() < deadline) {
        peers.idle(watch.longest_sleep());
        absent = peers.absent_ranks();
      }
      return absent;
    };
    watch.wait_slowly(is_done, [&](seconds) { peers.idle(watch.longest_sleep()); }, find_absent);
    return ranks.absorb(result.messages);
  };

  const descriptor own = agreed_settings(settings);
  proposal call{.key = unnamed_key(0, 0),
                .digest = call_hasher(own.header).add_details(own.details).digest({})};
  ranks.submit(call);
  if (!run_round({}).matches.front().needs_resolution) {
    return;
  }
  const std::vector<eager_payload>& payloads = run_round(call_summary_of(own)).eager_payloads;
  std::vector<int> everyone;
  std::vector<std::string_view> summaries(payloads.size());
  for (int rank = 0; rank < place.size; ++rank) {
    const auto index = static_cast<std::size_t>(rank);
    everyone.push_back(rank);
    summaries[index] = text_in(payloads[index].data);
  }
  raise<mismatch_error>({explain_mismatch("their settings", everyone, summaries)});
}

}  // namespace hvcore::detail
