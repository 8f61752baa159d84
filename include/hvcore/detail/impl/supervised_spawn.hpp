// Defines what <hvcore/supervised_spawn.hpp> declares.
#pragma once

#include <hvcore/detail/launch/elastic_policy.hpp>
#include <hvcore/detail/launch/spawned_job.hpp>
#include <hvcore/detail/launch/supervisor.hpp>
#include <hvcore/supervised_spawn.hpp>

namespace hvcore::detail {

HVCORE_OUT_OF_LINE void spawn_elastic_ranks(int size, rank_body body, const spawn_options& options,
                                            const loss_policy& policy) {
  if (policy.max_losses < 0 || policy.max_losses > 10'000) {
    raise<usage_error>({"max_losses is ", policy.max_losses, "; expected 0 to 10000"});
  }
  if (options.ranks != rank_kind::process) {
    raise<usage_error>({"only ranks that are processes can be lost and replaced"});
  }
  spawned_job job(size, policy.max_losses, options.settings, body);
  elastic_policy rules(job, options.grace, policy.max_losses, policy.replace);
  supervisor(job, rules).run();
}

}  // namespace hvcore::detail
