// hvcore marks its set-up code as cold. GCC takes the code after a call of a cold function for cold
// too, and compiles it for size, which would slow a user's training loop. This file is compiled to
// assembly, and check-callers verifies that none of the marked places lies among the unlikely code.

#include <hvcore/backends/any.hpp>
#include <hvcore/elastic.hpp>
#include <hvcore/hvcore.hpp>
#include <hvcore/training.hpp>

// NOLINTNEXTLINE(*-macro-usage): asm needs a literal.
#define MARK(place) asm volatile("# caller " place)

namespace callers {

using communicator = hvcore::communicator<hvcore::shm_backend>;

void of_config() {
  const hvcore::config settings;
  MARK("config");
}

void of_communicator() {
  const communicator comm;
  MARK("communicator");
}

void of_group(const hvcore::shm_group& group) {
  const hvcore::shm_backend backend(group);
  MARK("shm_group");
}

void of_any_backend() {
  const hvcore::any_backend backend;
  MARK("any_backend");
}

void of_chosen_backend() {
  const hvcore::any_backend backend(hvcore::backend_kind::shm);
  MARK("backend_kind");
}

#if defined(HVCORE_WITH_GLOO)
void of_gloo() {
  const hvcore::gloo_backend backend;
  MARK("gloo_backend");
}
#endif

void of_spawn() {
  hvcore::spawn(2, [](communicator&) { MARK("rank"); });
  MARK("spawn");
}

void of_supervised_spawn() {
  hvcore::spawn(2, [](communicator&) { MARK("supervised rank"); }, {}, {});
  MARK("supervised spawn");
}

void of_set_up(communicator& comm) {
  const hvcore::fusion_buffer buffer = comm.make_fusion_buffer(64);
  MARK("make_fusion_buffer");
  comm.start_timeline("trace.json");
  MARK("start_timeline");
  comm.stop_timeline();
  MARK("stop_timeline");
  const communicator half = comm.split(0);
  MARK("split");
  const communicator some = comm.subgroup({0});
  MARK("subgroup");
  communicator rest = comm.shrink();
  MARK("shrink");
  rest.shutdown();
  MARK("shutdown");
}

void of_reducer(communicator& comm, const hvcore::parameter& weight) {
  hvcore::gradient_reducer reducer(comm, {weight});
  MARK("gradient_reducer");
  reducer.mark_ready(0);
  reducer.step([](std::size_t, const hvcore::any_view&, const hvcore::any_view&) {});
  MARK("step");
}

void of_elastic_training(communicator& comm, int& step) {
  hvcore::elastic_state state;
  state.track("step", step);
  hvcore::run_elastic(comm, state, [&](communicator&) {
    MARK("elastic training");
    state.commit();
    MARK("commit");
  });
  MARK("run_elastic");
}

}  // namespace callers
