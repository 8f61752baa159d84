// Tests how the liveness probe finds the ranks that are holding up an operation.

#include <vector>

#include <hvcore/detail/control/liveness_probe.hpp>

#include "support/catch.hpp"

using hvcore::detail::control::liveness_probe;

TEST_CASE("an answer to a liveness probe counts for its operation and for no later one") {
  liveness_probe probe(3);
  const liveness_probe::id first = probe.start(7);
  probe.note_answer(0, first);
  probe.note_answer(2, first);
  CHECK(probe.absent_from(probe.start(7)) == std::vector{1});
  CHECK(probe.absent_from(probe.start(8)) == std::vector{0, 1, 2});
}

TEST_CASE("a probe that all have answered is repeated, but not for ranks that have finished") {
  liveness_probe probe(3);
  const liveness_probe::id first = probe.start(7);
  probe.note_answer(0, liveness_probe::final_answer(7));
  CHECK(probe.latest() == first);
  probe.note_answer(1, first);
  probe.note_answer(2, first);

  const liveness_probe::id second = probe.start(7);
  probe.note_answer(2, second);
  CHECK(probe.absent_from(second) == std::vector{1});
}

TEST_CASE("a rank that is behind joins the liveness probe of one that is ahead") {
  liveness_probe probe(3);
  probe.note_answer(2, {.operation = 8});
  const liveness_probe::id asked = probe.start(7);
  probe.note_answer(0, asked);
  CHECK(asked.operation == 8);
  CHECK(probe.absent_from(asked) == std::vector{1});
}
