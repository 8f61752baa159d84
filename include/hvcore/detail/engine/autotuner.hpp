// The autotuner, which config::autotune enables.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include <hvcore/detail/engine/collectives/context.hpp>
#include <hvcore/detail/negotiation/negotiator.hpp>
#include <hvcore/detail/negotiation/tuning.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/support/hash_table.hpp>
#include <hvcore/log.hpp>

namespace hvcore::detail {

/// Times the transfers of each step, and applies the sizes that a tuning_search asks for. A step
/// ends when a cached call comes up a second time, which every rank sees in the same round.
class autotuner {
 public:
  [[gnu::cold]] autotuner(transport& peers, transfer_context& context, const config& settings,
                          const logger& log)
      : peers_(peers), context_(context), log_(log), search_(free_sizes(context, settings)) {}

  /// All ranks call this before they run the matches of a round. It returns false once the search
  /// has settled.
  [[gnu::cold]] bool begin_transfers(const std::vector<match>& matches) {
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
  /// Returns the sizes to start from. A size that the user has set is not tuned.
  static transfer_sizes free_sizes(const transfer_context& context, const config& settings) {
    const bool fusion_is_free = settings.fusion_threshold == default_fusion_threshold;
    return {.fusion = fusion_is_free ? context.fusion_size(context.host) : 0,
            .chunk = settings.chunk_size == 0 ? context.properties.chunk_size : 0};
  }

  [[gnu::cold]] void finish_step() {
    std::vector<std::size_t> times(context_.ranks);
    const auto own = static_cast<std::size_t>(spent_.count());
    context_.allgather_evenly(bytes_of(own), reinterpret_cast<std::byte*>(times.data()));
    // The shortest time is the truest: the rank that started last did not wait for the others.
    search_.record(
        static_cast<double>(*std::min_element(times.data(), times.data() + times.size())));
    in_this_step_.clear();
    spent_ = {};
    ++steps_;

    const transfer_sizes next = search_.sizes();
    context_.fusion_threshold = next.fusion != 0 ? next.fusion : context_.fusion_threshold;
    if (next.chunk != 0 && context_.properties.chunk_size == context_.properties.transfer_size) {
      context_.host.transfer_size = next.chunk;
    } else if (next.chunk != 0) {
      peers_.set_chunk_size(next.chunk);
    }
  }

  [[gnu::cold]] void report() const {
    std::string line =
        concat({"autotune: settled after ", steps_, " steps; to keep the result, set ",
                "HVCORE_FUSION_THRESHOLD=", context_.fusion_threshold});
    if (search_.sizes().chunk != 0) {
      append(line, {" HVCORE_CHUNK_SIZE=", search_.sizes().chunk});
    }
    log_(context_.rank == 0 ? log_level::warning : log_level::info, line);
  }

  transport& peers_;
  transfer_context& context_;
  const logger& log_;
  tuning_search search_;
  hash_table<std::size_t> in_this_step_;  // Only the keys matter.
  clock::time_point started_{};
  clock::duration spent_{};
  int steps_ = 0;
};

}  // namespace hvcore::detail
