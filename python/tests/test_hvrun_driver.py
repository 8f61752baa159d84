"""Checks the decisions of the elastic driver. These tests start no process."""

import random

import pytest

from hvcore.run._decision import Decision
from hvcore.run._driver import Driver
from hvcore.run._limits import Limits


class Simulation:
    """A driver and its running workers, which are named by host and slot, such as a0."""

    def __init__(self, hosts, *limits, **named_limits):
        self.driver = Driver(Limits(*limits, **named_limits))
        self.workers = {}
        self.now = 0
        self.driver.set_hosts(hosts)
        self.first = self.step()

    def step(self, seconds=0):
        """Returns the decision as text, in which + starts, - releases and x cancels."""
        self.now += seconds
        self.decision = decision = self.driver.decide(self.now)
        self.workers.update({name_of(worker): worker for worker in decision.start})
        actions = {"-": decision.release, "x": decision.cancel, "+": decision.start}
        words = [sign + name_of(each) for sign, workers in actions.items() for each in workers]
        return decision.failure or " ".join(words + ["over"] * decision.is_over)

    def discover(self, **hosts):
        self.driver.set_hosts(hosts)
        return self.step()

    def report(self, names, line="member 1 2"):
        for name in names.split():
            self.driver.report(self.workers[name], line)
        return self.step()

    def end(self, names, succeeded=False, line=None):
        for worker in map(self.workers.pop, names.split()):
            if line:
                self.driver.report(worker, line)
            self.driver.exited(worker, succeeded, self.now)
        return self.step()


def name_of(worker):
    return "{}{}".format(*worker.slot)


def test_the_job_waits_for_its_slots_and_takes_all_up_to_the_maximum():
    job = Simulation({"a": 1}, 2, 1, 3)
    assert job.first == "" and "needs 2 slots and has 1" in job.decision.notes[0]
    assert job.discover(b=5, a=1) == "+a0 +b0 +b1"
    assert not any(worker.is_newcomer for worker in job.workers.values())
    assert job.discover(c=1, a=1, b=5) == ""


def test_the_wait_for_slots_ends():
    job = Simulation({}, 2, 2, timeout=10)
    assert job.step(9) == ""
    assert "elastic timeout of 10 s" in job.step(1)
    job = Simulation({"a": 2}, 2, 2, timeout=10)
    job.step(100)
    assert job.discover(a=1) == "-a1"
    assert job.step(9) == ""
    assert "needs 2 slots and has 1" in job.step(1)


def test_newcomers_go_last_and_know_where_the_job_is():
    job = Simulation({"b": 2}, 2, 1)
    assert job.discover(a=1, b=3) == "+b2 +a0"
    worker = job.workers["a0"]
    assert (worker.number, worker.place.rank, worker.place.size) == (3, 3, 4)
    assert worker.job_hosts == ("b", "a")


def test_a_removed_host_releases_members_and_cancels_newcomers():
    job = Simulation({"a": 1, "b": 1}, 2, 1)
    job.discover(a=1, b=2)
    assert job.discover(a=1) == "-b0 xb1"
    assert job.discover(a=1, b=1) == ""  # The slot is taken until its worker has left.
    assert job.end("b0 b1") == "+b0"


def test_the_state_is_handed_over_when_every_host_is_replaced():
    job = Simulation({"a": 2}, 2, 2, 2)
    assert job.discover(b=2) == "-a1 +b0"
    assert job.end("a1", True, "left") == "+b1"
    assert job.report("b0") == "-a0"


def test_a_slow_newcomer_starts_again_if_the_job_has_moved_out_of_its_sight():
    job = Simulation({"a": 1}, 1, 1)
    assert job.discover(b=1) == "+b0"
    assert job.discover(b=1, c=1) == "+c0"
    assert job.report("c0") == "-a0"
    job.end("a0", True, "left")
    assert job.report("c0", "member 0 1") == "xb0"
    assert job.end("b0") == "+b0" and "c" in job.workers["b0"].job_hosts


def test_a_failure_blacklists_the_host_for_good():
    job = Simulation({"a": 2, "b": 2, "c": 1}, 2, 2, 4)
    assert job.end("b0") == "-b1 +c0"
    assert job.end("b1", True, "left") == ""
    assert job.step(1e6) == ""


def test_a_newcomer_that_fails_costs_no_rank_and_no_reset():
    job = Simulation({"a": 2}, 2, 1, reset_limit=1, cooldown=(10, 10))
    assert job.discover(a=3, b=2) == "+a2 +b0 +b1"
    assert job.end("a2") == "" and "already run there stay" in job.decision.notes[0]
    assert job.end("b0") == ""
    assert [job.end("b1"), job.step(9), job.step(1)] == ["", "", "+a2 +b0 +b1"]
    job.report("a2")
    assert "reset limit of 1" in job.discover(a=2, b=2)


def test_the_replacement_of_a_failed_newcomer_is_no_reset():
    job = Simulation({"a": 1}, 1, 1, 2, reset_limit=1)
    assert [job.discover(a=1, b=1, c=1), job.end("b0")] == ["+b0", "+c0"]
    job.report("c0")
    assert "reset limit of 1" in job.end("c0")


def test_newcomers_that_keep_failing_do_not_restart_the_elastic_timeout():
    job = Simulation({"a": 1, "b": 1}, 2, 2, timeout=25, cooldown=(10, 10))
    job.end("b0")
    assert [job.step(10), job.end("b0"), job.step(10), job.end("b0")] == ["+b0", "", "+b0", ""]
    assert "elastic timeout of 25 s" in job.step(5)


def test_the_elastic_timeout_stands_still_while_a_newcomer_starts():
    job = Simulation({"a": 1, "b": 1}, 2, 2, timeout=25)
    job.end("b0")
    assert [job.step(10), job.discover(a=1, c=1), job.step(100)] == ["", "+c0", ""]
    assert [job.discover(a=1), job.step(14)] == ["xc0", ""]
    assert "elastic timeout of 25 s" in job.step(1)


def test_a_new_host_that_dies_is_one_reset():
    job = Simulation({"a": 1}, 1, 1, reset_limit=1)
    job.discover(a=1, b=3)
    assert [job.end("b0"), job.discover(a=1)] == ["", "xb1 xb2"]


def test_a_newcomer_that_joins_restarts_the_elastic_timeout():
    job = Simulation({"a": 1, "b": 1}, 2, 2, timeout=25, cooldown=(10, 10))
    job.end("b0")
    assert [job.step(10), job.report("b0"), job.step(100), job.end("b0")] == ["+b0", "", "", ""]


def test_a_host_that_dies_is_left_even_if_its_newcomer_exits_first():
    job = Simulation({"a": 1, "b": 2}, 3, 1)
    job.discover(a=1, b=3)
    assert [job.end("b2"), job.end("b0")] == ["", "-b1"]


def test_a_driver_without_a_blacklist_reports_none():
    driver = Driver(Limits(1, 1), uses_blacklist=False)
    driver.set_hosts({"a": 1, "b": 1})
    driver.exited(driver.decide(0).start[1], False, 0)
    assert driver.decide(0) == Decision()


def test_a_blacklisted_host_keeps_the_ranks_that_the_job_needs():
    job = Simulation({"a": 3}, 3, 2, timeout=10)
    assert job.end("a0") == ""
    assert job.step(100) == ""
    assert job.discover(a=3, b=2) == "+b0 +b1"
    assert job.report("b0 b1") == "-a1 -a2"


def test_the_cooldown_doubles_within_its_range():
    job = Simulation({"a": 1, "b": 2}, 1, 1, cooldown=(10, 60))
    for shortest, longest in [(20, 30), (40, 50), (60, 60)]:
        job.end("b0")
        job.end("b1")
        assert job.step(shortest - 0.001) == ""
        assert job.step(longest - shortest + 0.002) == "+b0 +b1"


def test_a_host_that_dies_is_one_reset():
    job = Simulation({"a": 1, "b": 2}, 1, 1, reset_limit=2)
    assert [job.end("b0"), job.end("b1")] == ["-b1", ""]
    assert job.discover(a=2, b=2) == "+a1"
    assert "reset limit of 2" in job.discover(a=3, b=2)
    assert "reset limit of 0" in Simulation({"a": 2}, 1, 1, reset_limit=0).end("a1")


def test_newcomers_alone_are_no_job():
    job = Simulation({"a": 1}, 1, 1)
    job.discover(a=1, b=1)
    assert job.end("a0") == "" and job.decision.is_in_doubt
    assert "no rank is left" in job.step(10)


def test_a_newcomer_that_exits_well_does_not_finish_the_job():
    job = Simulation({"a": 1}, 1, 1)
    job.discover(a=1, b=1)
    assert job.end("b0", True) == ""
    assert "no rank is left" in job.end("a0")


def test_a_rank_that_leaves_by_itself_returns_only_with_its_slot():
    job = Simulation({"a": 1, "b": 1}, 1, 1)
    assert job.end("b0", True, "left") == ""
    assert job.discover(a=1) == ""
    assert job.discover(a=1, b=1) == "+b0"


def test_a_free_slot_replaces_that_of_a_rank_that_has_left_the_same_host():
    job = Simulation({"a": 4}, 2, 2, 2)
    assert job.end("a1", True, "left") == "+a2"
    assert job.end("a2") == ""  # A newcomer has failed, so a3 is not tried.
    job.driver.expect_no_more_slots()
    assert job.step() == "the job needs 2 slots and has 1"


def test_ranks_that_leave_a_host_are_replaced_on_another_if_there_is_one():
    job = Simulation({"a": 4, "b": 4}, 2, 1, 2)
    assert [job.end("a1", True, "left"), job.report("b0")] == ["+b0", ""]
    assert job.end("a0", True, "left") == "+b1"


def formed(job, names):
    """Reports that these workers are now the job's ranks, in this order."""
    for rank, name in enumerate(names.split()):
        job.driver.report(job.workers[name], f"member {rank} {len(names.split())}")
    return job.step()


def test_a_released_rank_has_the_state_until_it_has_left():
    job = Simulation({"a": 1, "b": 1}, 2, 1)
    assert job.discover(a=1) == "-b0"
    assert [job.end("a0"), formed(job, "b0"), job.step(10)] == ["", "", ""]
    assert job.end("b0", True, "finished") == "over"

    job = Simulation({"a": 1, "b": 1}, 2, 1)
    job.discover(a=1)
    job.end("a0")
    assert "no rank is left" in job.report("b0", "left")


def test_the_last_released_rank_leaves_room_for_newcomers():
    job = Simulation({"a": 1, "b": 1}, 2, 2, 2)
    job.discover(a=1)
    job.end("a0")
    assert job.discover(c=2) == "+c0 +c1"
    assert job.workers["c0"].place.rank == 1 and "b" in job.workers["c0"].job_hosts


def test_a_rank_that_the_others_have_excluded_is_replaced():
    job = Simulation({"a": 1, "b": 1, "c": 1}, 2, 2, 2, timeout=5)
    formed(job, "a0 b0")
    assert [job.step(100), formed(job, "a0"), job.step(4)] == ["", "", "xb0"]
    assert job.end("b0") == "+c0"
    formed(job, "a0 c0")
    assert [formed(job, "c0"), job.step(4)] == ["", "xa0"]
    assert "elastic timeout of 5 s" in job.step(5)


def test_a_rank_is_excluded_even_if_a_newcomer_has_taken_its_place_at_once():
    job = Simulation({"a": 1, "b": 1}, 2, 1)
    formed(job, "a0 b0")
    job.discover(a=1, b=1, c=1)
    formed(job, "a0")
    formed(job, "a0 c0")
    assert job.step(4) == "xb0"


def test_late_reports_exclude_nobody():
    job = Simulation({"a": 2}, 2, 1)
    job.discover(a=3)
    job.report("a2", "member 2 3")
    formed(job, "a0 a1")  # These lines are older than that of a2.
    job.report("a0", "member 0 3")
    assert [job.step(100), job.report("a1", "member 1 3"), job.step(100)] == ["", "", ""]


def test_a_rank_that_exits_well_during_the_training_has_left():
    job = Simulation({"a": 1, "b": 1}, 2, 2, timeout=5)
    formed(job, "a0 b0")
    assert [job.end("b0", True), formed(job, "a0")] == ["", ""]
    assert job.discover(a=1, b=1, c=1) == "+c0"
    job.end("c0")
    assert "elastic timeout of 5 s" in job.step(5)


def test_a_host_that_dies_is_one_reset_even_if_one_of_its_ranks_exits_well():
    job = Simulation({"a": 2, "b": 2}, 4, 1, reset_limit=1)
    formed(job, "a0 a1 b0 b1")
    assert [job.end("b0", True), job.end("b1"), formed(job, "a0 a1")] == ["", "", ""]


def test_all_ranks_may_exit_well_during_the_training():
    job = Simulation({"a": 2}, 2, 2, reset_limit=0)
    formed(job, "a0 a1")
    assert [job.end("a0", True), job.step(100), job.end("a1", True)] == ["", "", "over"]


def test_the_ranks_may_exit_well_even_if_their_slots_end_with_them():
    job = Simulation({"a": 1, "b": 1}, 2, 2, reset_limit=0)  # Spark's tasks are such slots.
    formed(job, "a0 b0")
    job.driver.set_hosts({"a": 1})
    job.driver.expect_no_more_slots()
    assert [job.end("b0", True), job.step(100), job.end("a0", True)] == ["", "", "over"]


def test_the_end_of_the_training_ends_all_changes():
    job = Simulation({"a": 3}, 1, 1)
    job.discover(a=4)
    job.report("a0 a1", "finished")
    assert job.discover(b=1) == ""
    assert job.end("a0 a1", True) == ""
    assert job.step(10) == "xa2 xa3 over"  # a2 is stopped or cut off.


@pytest.mark.parametrize("line", [None, "finished"])
def test_a_failure_after_the_training_fails_the_job(line):
    job = Simulation({"a": 2}, 1, 1)
    job.end("a1", True, line)
    assert "rank 0 failed after" in job.end("a0", False, line)


@pytest.mark.parametrize(("minimum", "wanted"), [(1, "over"), (2, "minimum of 2 ranks ended")])
def test_a_program_that_reports_nothing_needs_the_minimum_to_succeed(minimum, wanted):
    job = Simulation({"a": 2}, 2, minimum)
    job.end("a0")
    assert wanted in job.end("a1", True)


def test_the_job_starts_again_without_a_host_that_cannot_be_reached():
    job = Simulation({"a": 1, "b": 1, "c": 1}, 2, 2, 2, reset_limit=0)
    job.driver.unreachable(job.workers.pop("a0"), 0)
    assert job.step() == "xb0"
    assert job.end("b0") == "+b0 +c0"
    assert [(each.place.rank, each.is_newcomer) for each in job.decision.start] == [
        (0, False),
        (1, False),
    ]
    assert job.step() == ""


def test_only_reserved_slots_are_used():
    job = Simulation({}, 2, 1)
    job.driver.set_reserved([("a", 1)])
    assert job.discover(a=2, b=1) == ""
    assert job.driver.permitted_slots(0) == [("a", 0), ("a", 1), ("b", 0)]
    job.driver.set_reserved([("a", 1), ("b", 0)])
    assert job.step() == "+a1 +b0"
    assert formed(job, "a1 b0") == ""
    job.driver.set_reserved([("a", 0), ("a", 1), ("b", 0)])
    assert job.step() == "+a0"
    job.end("b0")
    assert job.driver.permitted_slots(0) == [("a", 0), ("a", 1)]


def test_the_job_does_not_wait_if_no_host_can_be_reached():
    job = Simulation({"a": 1}, 1, 1)
    job.driver.unreachable(job.workers["a0"], 0)
    assert job.step() == "none of the hosts can be reached"


@pytest.mark.parametrize("seed", range(30))
def test_no_slot_has_two_workers_and_the_state_is_never_released(seed):
    choose = random.Random(seed)
    driver = Driver(Limits(1, 1, 4, timeout=1e9, cooldown=(1, 4)))
    driver.set_hosts({"a": 2})
    members, joining, dismissed = [], [], []
    for now in range(200):
        decision = driver.decide(now)
        assert not decision.is_over
        for worker in decision.start:
            (joining if worker.is_newcomer else members).append(worker)
        members = [each for each in members if each not in decision.release]
        joining = [each for each in joining if each not in decision.cancel]
        dismissed += decision.release + decision.cancel
        slots = [each.slot for each in members + joining + dismissed]
        assert members and len(set(slots)) == len(slots)
        match choose.randrange(4):
            case 0:
                driver.set_hosts({name: choose.randrange(4) for name in choose.sample("abc", 2)})
            case 1 if joining:
                members.append(joining.pop())
                driver.report(members[-1], "member 1 2")
            case 2 if dismissed:
                driver.exited(dismissed.pop(), True, now)
            case 3 if len(members) > 1:
                driver.exited(members.pop(choose.randrange(len(members))), False, now)
