// Defines what <hvcore/spawn.hpp> declares.
#pragma once

#include <hvcore/detail/launch/fail_fast_policy.hpp>
#include <hvcore/detail/launch/spawned_job.hpp>
#include <hvcore/detail/launch/supervisor.hpp>
#include <hvcore/spawn.hpp>

namespace hvcore::detail {

HVCORE_OUT_OF_LINE void spawn_ranks(int size, rank_body body, const spawn_options& options) {
  spawned_job job(size, 0, options.settings, body);
  if (options.ranks == rank_kind::thread) {
    job.run_on_threads();
    job.exits().raise_first_failure();
  } else {
    fail_fast_policy rules(job, options.grace);
    supervisor(job, rules).run();
  }
}

}  // namespace hvcore::detail
