// The conformance suite checks what every backend must do, at any number of ranks. It needs no test
// framework, so a backend outside this tree can run it too; see docs/backends.md.
#pragma once

#include <array>
#include <exception>
#include <string>
#include <utility>

#include "conformance/adasum.hpp"
#include "conformance/compression.hpp"
#include "conformance/element_types.hpp"
#include "conformance/matching.hpp"
#include "conformance/membership.hpp"
#include "conformance/memory.hpp"
#include "conformance/messages.hpp"
#include "conformance/movement.hpp"
#include "conformance/random_mix.hpp"
#include "conformance/reductions.hpp"
#include "conformance/rooted.hpp"
#include "conformance/scans.hpp"
#include "conformance/sparse.hpp"
#include "conformance/widening.hpp"

namespace conformance {

/// Returns the settings to test. Run the suite once with each, on a new communicator.
inline std::array<hvcore::config, 3> configurations() {
  const hvcore::seconds timeout(120);
  return {{
      {.timeout = timeout},
      // With these settings, small tensors take the paths of huge ones, and the cache often evicts.
      {.chunk_size = 4096, .cache_capacity = 4, .timeout = timeout, .background_thread = false},
      {.fusion_threshold = 0,
       .cache_capacity = 0,
       .timeout = timeout,
       .background_delay = hvcore::seconds(0),
       .average_over_joined = true},
  }};
}

/// Does what run_suite() does. If `started` is not null, it gets the name of each case before that
/// case runs.
template <class Comm>
void run_cases(Comm& comm, void (*started)(const char* name)) {
  const std::initializer_list<std::pair<const char*, void (*)(Comm&)>> cases{
      {"allreduce of every type", allreduce_of_every_type},
      {"scalars and scaling", scalars_and_scaling},
      {"averages are exact", averages_are_exact},
      {"special values, float", special_values_reach_everyone<float>},
      {"special values, float16", special_values_reach_everyone<hvcore::float16>},
      {"special values, bfloat16", special_values_reach_everyone<hvcore::bfloat16>},
      {"half types round once", half_types_round_once},
      {"all ranks get the same bits", all_ranks_get_the_same_bits},
      {"reduce", reduce_to_each_root},
      {"reducescatter", reducescatter_with_every_op},
      {"compression", compression_in_transfer},
      {"int8", int8_stays_within_its_bound},
      {"adasum", adasum_follows_its_definition},
      {"sparse allreduce", sparse_rows_add_up},
      {"halves into float", halves_into_float},
      {"scans", scans_in_rank_order},
      {"broadcast", broadcast_from_each_root},
      {"allgather", allgather_of_uneven_rows},
      {"gather and scatter", gather_and_scatter},
      {"alltoall", alltoall_with_splits},
      {"byte strings", byte_strings},
      {"a failed output", a_failed_output_harms_only_its_own_rank},
      {"messages", messages},
      {"groups", groups_mix_types},
      {"strided views", strided_views},
      {"fusion buffers", fusion_buffers},
      {"any order from two threads", any_order_from_two_threads},
      {"blocking and not, in step", blocking_and_not_in_step},
      {"polling", polling_makes_progress},
      {"barrier", barrier_waits_for_everyone},
      {"small tensors fuse", small_tensors_fuse},
      {"mismatches", mismatches_are_explained},
      {"rejected calls", rejections_reach_the_others},
      {"a name in flight", a_name_in_flight_is_taken},
      {"join, epoch after epoch", join_epoch_after_epoch},
      {"join and every collective", every_collective_with_a_joined_rank},
      {"join and sums", a_joined_rank_adds_nothing_to_a_sum},
      {"calls around a join", calls_around_a_join},
      {"a retry before a join", a_retry_after_a_rejection_precedes_a_join},
      {"split", split_by_color_and_key},
      {"overlapping subgroups", overlapping_subgroups_are_independent},
      {"random mix", random_mix},
  };
  for (const auto& [name, run] : cases) {
    if (started != nullptr) {
      started(name);
    }
    try {
      run(comm);
      comm.barrier({.name = name});
    } catch (const hvcore::peer_error&) {
      throw;  // Another rank has failed first, and it reports the cause.
    } catch (const std::exception& problem) {
      throw std::logic_error(std::string(name) + ": " + problem.what());
    }
  }
}

/// Runs every case. All ranks must call it. It throws at the first failure, and names the case.
template <class Comm>
void run_suite(Comm& comm) {
  run_cases(comm, nullptr);
}

}  // namespace conformance
