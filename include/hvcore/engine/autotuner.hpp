#pragma once

#include <algorithm>
#include <cstddef>

#include <hvcore/engine/collectives/context.hpp>
#include <hvcore/log.hpp>
#include <hvcore/negotiation/negotiator.hpp>
#include <hvcore/negotiation/tuning.hpp>
#include <hvcore/platform/clock.hpp>
#include <hvcore/support/hash_table.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// Times the transfers of each step, and applies the sizes that a tuning_search asks for. A step
/// ends where a cached call recurs, which every rank sees in the same round.
class autotuner {
 public:
  [[gnu::cold]] autotuner(transport& link, transfer_context& context, const config& settings,
                          const logger& log)
      : link_(link), context_(context), log_(log), search_(free_sizes(context, settings)) {}

  /// Collective, before the matches of a round run. Returns false once it has settled.
  [[gnu::cold]] bool begin_transfers(const lean_vector<match>& matches) {
    bool recurs = false;
    for (const match& found : matches) {
      recurs = recurs || (found.cached && in_this_step_.find(found.key) != nullptr);
    }
    if (recurs && !search_.is_settled()) {
      finish_step();
    }
    if (search_.is_settled()) {
      report();
      return false;
    }
    for (const match& found : matches) {
      if (found.cached) {
        in_this_step_[found.key] = 1;
      }
    }
    started_ = clock::now();
    return true;
  }

  void end_transfers() { spent_ += clock::now() - started_; }

 private:
  /// A size that the user has set stays as it is.
  static transfer_sizes free_sizes(const transfer_context& context, const config& settings) {
    const bool fusion_is_free = settings.fusion_threshold == default_fusion_threshold;
    return {.fusion = fusion_is_free ? context.fusion_size(context.host) : 0,
            .chunk = settings.chunk_size == 0 ? context.properties.chunk_size : 0};
  }

  void finish_step() {
    lean_vector<std::size_t> times(context_.ranks);
    const auto own = static_cast<std::size_t>(spent_.count());
    context_.allgather_evenly(bytes_of(own), reinterpret_cast<std::byte*>(times.data()));
    // The rank that was last to see the round complete has waited for nobody.
    search_.record(static_cast<double>(*std::min_element(times.begin(), times.end())));
    in_this_step_.clear();
    spent_ = {};
    ++steps_;

    const transfer_sizes next = search_.sizes();
    context_.fusion_threshold = next.fusion != 0 ? next.fusion : context_.fusion_threshold;
    if (next.chunk != 0 && context_.properties.chunk_size == context_.properties.transfer_size) {
      context_.host.transfer_size = next.chunk;
    } else if (next.chunk != 0) {
      link_.set_chunk_size(next.chunk);
    }
  }

  void report() const {
    text line = concat({"autotune: settled after ", steps_, " steps; to keep the result, set ",
                        "HVCORE_FUSION_THRESHOLD=", context_.fusion_threshold});
    if (search_.sizes().chunk != 0) {
      line.append({" HVCORE_CHUNK_SIZE=", search_.sizes().chunk});
    }
    log_(context_.rank == 0 ? log_level::warning : log_level::info, line);
  }

  transport& link_;
  transfer_context& context_;
  const logger& log_;
  tuning_search search_;
  hash_table<std::size_t> in_this_step_;  // A set of keys.
  clock::time_point started_{};
  clock::duration spent_{};
  int steps_ = 0;
};

}  // namespace hvcore::detail
